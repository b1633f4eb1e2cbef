"""Making a new index."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from fewvit.calibration.exposure import Exposure, Trial
from fewvit.data.example import Example
from fewvit.errors import FewvitError, log, plural, suggest
from fewvit.index import fitting
from fewvit.index.choices import Choices
from fewvit.index.naming import embed_names, find_text_tower
from fewvit.index.photos import photo_of, thumbnail_of
from fewvit.index.storage.connection import creating
from fewvit.index.storage.manifest import Build, Manifest, Tuning
from fewvit.index.storage.records import ClassRow, to_blob
from fewvit.index.storage.trials import write_trials
from fewvit.index.storage.writer import Writer
from fewvit.models.fitter import Fitter
from fewvit.models.model import (
    Model,
    branch_alone,
    device_of,
    embedder_of,
    fingerprint,
    pack,
    preprocess_of,
    with_branch,
)
from fewvit.models.pairing import embedding_shape, pair
from fewvit.models.tracing import compiler_for
from fewvit.runtime.cache import digest
from fewvit.runtime.compilation import PRECISIONS, Compiled
from fewvit.runtime.embedder import Embedder, EmbedderSpec, Shortcut
from fewvit.runtime.embedding import Embedded, embed, labelled
from fewvit.runtime.session import graph_runner
from fewvit.system import ranks as processes
from fewvit.system.files import PathLike
from fewvit.system.outputs import Output
from fewvit.training.tuning import workspace
from fewvit.training.tuning.options import TuneOptions

SHARED_BLOCK = 256  # Images that each process embeds before they compare notes.


@dataclass
class Prepared:
    model: Model
    fitter: Fitter
    compiled: Compiled
    embedder: Embedder
    text_tower: str | None
    names: dict[str, np.ndarray]  # Each label's vector, if there is a text tower.
    tuning: Tuning | None = None
    trials: Sequence[Trial] = ()


def prepare(
    examples: Sequence[Example],
    model: Model | PathLike | None,
    choices: Choices,
    precision: str,
    device: str,
    ranks: processes.Ranks = processes.Ranks(),  # noqa: B008 (it is frozen)
) -> Prepared:
    """Load the model and the head, and choose how to embed."""
    if precision not in PRECISIONS:
        raise FewvitError(f"Unknown precision {precision!r}. {suggest(precision, PRECISIONS)}")
    heads = [choices.head] if choices.head else []
    model, (fitter,) = pair(model, heads, choices.options, device, choices.may_idle)
    tower = find_text_tower(model) if choices.names else None
    names = {}
    if tower and ranks.leads:
        labels = sorted({example.label for example in examples})
        vectors = embed_names(tower, labels, embedding_shape(model).width)
        names = dict(zip(labels, vectors, strict=True))
    compiled = _compile(model, examples, precision, ranks)
    embedder = _embedder(model, compiled).with_views(choices.extra_views)
    return Prepared(model, fitter, compiled, embedder, tower, names)


def tuned(
    prepared: Prepared,
    examples: Sequence[Example],
    options: TuneOptions,
    precision: str,
    out: Path,
    ranks: processes.Ranks,
) -> Prepared:
    """Tune in the leading process, and compile again if that helped."""
    from fewvit.training.tuning.tune import Untuned, tune

    untuned = Untuned(prepared.model, prepared.embedder, prepared.fitter, prepared.names)
    folder = workspace.folder_beside(out)
    result = ranks.gather(tune(untuned, examples, options, folder) if ranks.leads else None)[0]
    assert result
    found = Tuning(0, 0.0, None, None, 0)
    if (before := result.before) and (after := result.after):
        photos = len(result.trained_on)
        found = Tuning(photos, after.share, before.accuracy, after.accuracy, after.photos)
    if result.branch is None:
        return replace(prepared, tuning=found)
    model = with_branch(prepared.model, result.branch, result.trained_on)
    compiled, shortcut = prepared.compiled, None
    timed = compiled.precision != "int8"
    if result.branch.shared or not compiled.graph:
        compiled = _compile(model, examples, precision, ranks, timed)
    elif (rest := _compile(branch_alone(result.branch), examples, precision, ranks, timed)).graph:
        # The untuned graph stays as it is, so its vectors need not be computed again.
        compiled = compiled.followed_by(rest)
        shortcut = Shortcut(prepared.embedder.spec.key, graph_runner(rest.graph))
    else:
        compiled = rest  # No graph: the whole model runs in torch.
    embedder = replace(_embedder(model, compiled), shortcut=shortcut)
    embedder = embedder.with_views(prepared.embedder.spec.extra_views)
    added = (0, result.branch.backbone.width)
    names = {label: np.pad(vector, added) for label, vector in prepared.names.items()}
    tower = prepared.text_tower
    return Prepared(model, prepared.fitter, compiled, embedder, tower, names, found, result.trials)


def _compile(
    model: Model,
    examples: Sequence[Example],
    precision: str,
    ranks: processes.Ranks,
    timed: bool = True,
) -> Compiled:
    images = [example.image for example in examples]
    mine = compiler_for(model).choose(precision, images, timed) if ranks.leads else None
    compiled = ranks.gather(mine)[0]
    assert compiled
    return compiled


def _embedder(model: Model, compiled: Compiled) -> Embedder:
    if compiled.graph and device_of(model).type == "cpu":
        return Embedder(graph_runner(compiled.graph), _graph_spec(model, compiled))
    return embedder_of(model)


def build(
    output: Output,
    examples: Sequence[Example],
    prepared: Prepared,
    thumbnails: bool,
    strict: bool,
    ranks: processes.Ranks,
) -> None:
    images = labelled(examples, _embed_shared(prepared.embedder, examples, ranks), strict)
    if ranks.leads:
        write_index(output, images, prepared, thumbnails)
    else:
        for _ in images:
            pass
    ranks.gather(None)


def write_index(
    output: Output, images: Iterable[Embedded], prepared: Prepared, thumbnails: bool
) -> None:
    rest = iter(images)
    first = next(rest)
    width = len(first.vector)
    exposure = Exposure(frozenset(prepared.model.trained_on), prepared.trials)
    with creating(output, Manifest(_describe(prepared, width, thumbnails))) as writer:
        _enrol(writer, chain([first], rest), prepared.names, exposure)
        _store_model(writer, prepared)
        writer.update(tuning=prepared.tuning, last_built=writer.next_id("photos") - 1)
        support, ids = fitting.support_of(writer.photos(), writer.manifest.build, writer.classes())
        fitting.fit(prepared.fitter, support, ids, exposure).write(writer)
    if prepared.tuning:
        workspace.clear(workspace.folder_beside(output.path))


def _graph_spec(model: Model, compiled: Compiled) -> EmbedderSpec:
    return EmbedderSpec(compiled.key, preprocess_of(model), compiled.precision, "onnx")


def _describe(prepared: Prepared, dimensions: int, thumbnails: bool) -> Build:
    model, compiled = prepared.model, prepared.compiled
    views, tower = prepared.embedder.spec.extra_views, prepared.text_tower
    return Build(
        id=digest(fingerprint(model), _graph_spec(model, compiled).key, views, tower),
        backbone=model.settings.backbone,
        head=prepared.fitter.spec.name,
        height=model.settings.size.height,
        width=model.settings.size.width,
        fit=model.settings.fit,
        dimensions=dimensions,
        graph=compiled.key,
        precision=compiled.precision,
        reason=compiled.reason,
        thumbnails=thumbnails,
        extra_views=views,
        text_tower=tower,
    )


def _enrol(
    writer: Writer, images: Iterable[Embedded], names: Mapping[str, np.ndarray], exposure: Exposure
) -> None:
    ids: dict[str, int] = {}
    sizes, repeated = Counter[str](), 0
    for image in images:
        class_id = ids.setdefault(image.label, len(ids) + 1)
        if not writer.add_photo(
            photo_of(image, writer.count("photos") + 1, class_id, "build", exposure)
        ):
            repeated += 1
            continue
        sizes[image.label] += 1
        if writer.manifest.build.thumbnails:
            writer.add_picture(thumbnail_of(image))
    for label, class_id in ids.items():
        name = to_blob(names[label]) if names else b""
        writer.put_class(ClassRow(class_id, label, sizes[label], extra=name))
    if repeated:
        log.warning(
            f"Leaving out {plural(repeated, 'exact duplicate')} of another image in the same class."
        )


def _store_model(writer: Writer, prepared: Prepared) -> None:
    model, weights = pack(prepared.model, whole=False)
    head, head_weights = prepared.fitter.pack()
    writer.put_description("model", model)
    writer.put_description("head", head)
    writer.put_blob("graph", prepared.compiled.graph)
    writer.put_blob("weights", weights)
    writer.put_blob("head", head_weights)
    write_trials(writer, prepared.trials)


def _embed_shared(
    embedder: Embedder, examples: Sequence[Example], ranks: processes.Ranks
) -> Iterator[Embedded]:
    """Embed in order. Under torchrun, each process takes its part of every block."""
    images = [example.image for example in examples]
    if ranks.count == 1:
        yield from embed(embedder, images)
        return
    for start in range(0, len(images), SHARED_BLOCK * ranks.count):
        mine = images[start + ranks.rank * SHARED_BLOCK :][:SHARED_BLOCK]
        for part in ranks.gather(list(embed(embedder, mine))):
            yield from part
