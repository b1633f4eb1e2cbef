"""Making a new index."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

import numpy as np

from fewvit import ranks as processes
from fewvit.building.recogniser import Prepared, graph_spec
from fewvit.calibration.folds import Exposure
from fewvit.datasets.examples import Example
from fewvit.encoders.cache import digest
from fewvit.encoders.embedding import Embedded, embed, labelled
from fewvit.encoders.ensemble import Embedder
from fewvit.errors import log, plural
from fewvit.gallery import fitting
from fewvit.gallery.copies import copying
from fewvit.gallery.photos import photo_of, pictures_of
from fewvit.networks.model import fingerprint, pack
from fewvit.networks.pairing import embedding_shape
from fewvit.outputs import Output
from fewvit.store.connection import creating
from fewvit.store.manifest import Build, Manifest
from fewvit.store.networks import write_trials
from fewvit.store.schema import ClassRow, to_blob
from fewvit.store.writer import Writer
from fewvit.training import workspace

SHARED_BLOCK = 256  # Images that each process embeds before they compare notes.


def build(
    output: Output,
    examples: Sequence[Example],
    prepared: Prepared,
    thumbnails: bool,
    keep_photos: bool,
    strict: bool,
    ranks: processes.Ranks,
) -> None:
    results = _embed_shared(prepared.embedder, examples, ranks)
    with copying(output.path, keep_photos and ranks.leads) as copier:
        results = copier.attach([example.image for example in examples], results)
        images = labelled(examples, results, strict)
        if ranks.leads:
            write_index(output, images, prepared, thumbnails, keep_photos)
        else:
            for _ in images:
                pass
    ranks.gather(None)


def write_index(
    output: Output,
    images: Iterable[Embedded],
    prepared: Prepared,
    thumbnails: bool,
    keep_photos: bool = False,
) -> None:
    rest = iter(images)
    first = next(rest)
    width = len(first.vector)
    exposure = Exposure(frozenset(prepared.model.trained_on), prepared.trials)
    with creating(output, Manifest(describe(prepared, width, thumbnails, keep_photos))) as writer:
        _enrol(writer, chain([first], rest), prepared.names, exposure)
        store_model(writer, prepared)
        writer.update(tuning=prepared.tuning, last_built=writer.next_id("photos") - 1)
        support, ids = fitting.support_of(writer.photos(), writer.manifest.build, writer.classes())
        fitting.fit(prepared.fitter, support, ids, exposure).write(writer)
    if prepared.tuning:
        workspace.clear(workspace.folder_beside(output.path))


def write_empty(output: Output, prepared: Prepared) -> None:
    width = embedding_shape(prepared.model).width
    build = describe(prepared, width, thumbnails=True, keep_photos=True)
    with creating(output, Manifest(build)) as writer:
        store_model(writer, prepared)


def describe(prepared: Prepared, dimensions: int, thumbnails: bool, keep_photos: bool) -> Build:
    model, compiled = prepared.model, prepared.compiled
    views, tower = prepared.embedder.spec.extra_views, prepared.text_tower
    return Build(
        id=digest(fingerprint(model), graph_spec(model, compiled).key, views, tower),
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
        keep_photos=keep_photos,
        tune_backbone=prepared.tune_backbone,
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
        for picture in pictures_of(image, writer.manifest.build.thumbnails):
            writer.add_picture(picture)
    for label, class_id in ids.items():
        name = to_blob(names[label]) if names else b""
        writer.add_class(ClassRow(class_id, label, sizes[label], extra=name))
    if repeated:
        log.warning(
            f"Leaving out {plural(repeated, 'exact duplicate')} of another image in the same class."
        )


def store_model(writer: Writer, prepared: Prepared) -> None:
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
