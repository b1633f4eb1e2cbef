"""Making a new index."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fewvit.data.example import Example
from fewvit.errors import FewvitError, log, plural, suggest
from fewvit.heads.contract import Head
from fewvit.index import records
from fewvit.index.fitting import refit
from fewvit.index.store import creating
from fewvit.models.fitter import Fitter
from fewvit.models.model import Model, device_of, embedder_of, fingerprint, pack, preprocess_of
from fewvit.models.pairing import pair
from fewvit.models.tracing import compiler_for
from fewvit.runtime.cache import digest
from fewvit.runtime.compilation import PRECISIONS, Compiled
from fewvit.runtime.embedder import Embedder, EmbedderSpec
from fewvit.runtime.embedding import Embedded, embed, labelled
from fewvit.runtime.session import graph_runner
from fewvit.system import ranks as processes
from fewvit.system.files import PathLike
from fewvit.system.outputs import Output

SHARED_BLOCK = 256  # Images that each process embeds before they compare notes.


@dataclass
class Prepared:
    model: Model
    fitter: Fitter
    compiled: Compiled
    embedder: Embedder


def prepare(
    examples: Sequence[Example],
    model: Model | PathLike | None,
    head: str | type[Head] | None,
    precision: str,
    device: str,
    options: Mapping[str, Any],
    ranks: processes.Ranks = processes.Ranks(),  # noqa: B008 (it is frozen)
) -> Prepared:
    """Load the model and the head, and choose how to embed."""
    if precision not in PRECISIONS:
        raise FewvitError(f"Unknown precision {precision!r}. {suggest(precision, PRECISIONS)}")
    model, (fitter,) = pair(model, [head] if head else [], options, device)
    choice = (
        compiler_for(model).choose(precision, [e.image for e in examples]) if ranks.leads else None
    )
    compiled = ranks.gather(choice)[0]
    assert compiled
    if compiled.graph and device_of(model).type == "cpu":
        embedder = Embedder(
            graph_runner(compiled.graph),
            EmbedderSpec(compiled.key, preprocess_of(model), compiled.precision, "onnx"),
        )
    else:
        embedder = embedder_of(model)
    return Prepared(model, fitter, compiled, embedder)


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
    model, compiled = prepared.model, prepared.compiled
    with creating(output) as store:
        _, repeated = records.insert_images(store, images, thumbnails)
        if repeated:
            log.warning(
                f"Leaving out {plural(repeated, 'exact duplicate')} of another image in "
                "the same class."
            )
        manifest, weights = pack(model, whole=False)
        head, head_weights = prepared.fitter.pack()
        embedder = {
            "backbone": model.settings.backbone,
            "size": model.settings.size,
            "fit": model.settings.fit,
            "dimensions": store.one("SELECT length(embedding) / 4 FROM images"),
            "precision": compiled.precision,
            "reason": compiled.reason,
            "key": compiled.key,
            "thumbnails": thumbnails,
        }
        built = digest(fingerprint(model), compiled.key)
        for key, value in {
            "built": built,
            "embedder": embedder,
            "model": manifest,
            "head": head,
        }.items():
            store.set(key, value)
        for name, data in {
            "graph": compiled.graph,
            "weights": weights,
            "head": head_weights,
        }.items():
            store.set_blob(name, data)
        refit(store, prepared.fitter)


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
