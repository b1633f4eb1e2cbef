"""`fewvit.export`: one ONNX graph from pixels to probabilities, checked against fewvit."""

from __future__ import annotations

import copy
import io
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from fewvit.answering.live import LiveIndex
from fewvit.answering.search import read_scoring_gallery
from fewvit.arrays import log_softmax
from fewvit.encoders.engine import graph_runner, open_session, score_runner
from fewvit.encoders.graphs import MOST_BYTES, chained
from fewvit.errors import FewvitError
from fewvit.evaluation.subject import open_either
from fewvit.files import PathLike, write_together
from fewvit.heads.memory import Memory, arrays_of
from fewvit.heads.ranking import Gallery
from fewvit.images.resizing import PADDING, Preprocess
from fewvit.networks.model import Model, blank_pixels, preprocess_of
from fewvit.networks.tracing import compiler_for
from fewvit.outputs import claim_folder, is_json_of_kind
from fewvit.store.connection import reading
from fewvit.store.memories import read_whole_memory
from fewvit.tensors import trace
from fewvit_episodes.sampler import positions

if TYPE_CHECKING:
    from fewvit.heads.contract import Head
    from fewvit.index import Index

MARK = "fewvit export"
TOLERANCE = 1e-3


@dataclass
class Parts:
    graph: bytes
    preprocess: Preprocess
    precision: str
    expected: Callable[[np.ndarray], np.ndarray]  # What fewvit gives for the last output.
    scorer: nn.Module | None = None
    labels: Sequence[str] = ()
    arrays: dict[str, Any] | None = None  # An index's memory.
    own_score: bytes = b""  # The graph of the head's `score`. The scorer then takes its logits too.


def export(
    source: Index | Model | PathLike,
    out: PathLike,
    *,
    head: str | type[Head] | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Write model.onnx and config.json, and an index's memory.npz. Return the configuration."""
    with claim_folder(out, force, _is_export) as output:
        opened = open_either(source, head, "cpu")
        parts = _of_model(opened) if isinstance(opened, Model) else _of_index(opened._live)
        config, graph = _assemble(parts)
        output.require_free()
        _write(output.path, config, graph, parts.arrays)
    return config


def _is_export(folder: Path) -> bool:
    return is_json_of_kind(folder / "config.json", MARK)


def _assemble(parts: Parts) -> tuple[dict[str, Any], bytes]:
    """Return the configuration, and one verified graph that embeds and then scores."""
    samples = _samples(parts.preprocess)
    graph = _with_scorer(parts, parts.scorer, samples[0]) if parts.scorer else parts.graph
    config = {
        "kind": MARK,
        "format": 1,
        "height": parts.preprocess.size.height,
        "width": parts.preprocess.size.width,
        "fit": parts.preprocess.fit,
        "padding": PADDING,
        "precision": parts.precision,
        "largest_difference": _verify(graph, parts, samples),
        "own_score": bool(parts.own_score),
        "labels": list(parts.labels),
    }
    return config, graph


def _with_scorer(parts: Parts, scorer: nn.Module, pixels: np.ndarray) -> bytes:
    graph, values = parts.graph, {"embedding": graph_runner(parts.graph)(pixels)}
    if parts.own_score:
        values["logits"] = score_runner(parts.own_score)(values["embedding"])
        links = {"embedding": "query"}
        graph = chained(graph, parts.own_score, links, "head/", ["embedding", "logits"])
    links = {name: f"{name}_in" for name in values}
    last = trace(scorer, {links[k]: torch.tensor(v) for k, v in values.items()}, ["probabilities"])
    return chained(graph, last, links, "scoring/", ["embedding", "probabilities"])


class Scorer(nn.Module):
    """A memory as a graph. A table of each class's references stands in for scatter."""

    def __init__(self, gallery: Gallery, temperature: float) -> None:
        super().__init__()
        memory, self.temperature = gallery.memory, temperature
        self.memory = _in_torch(replace(memory, classes=None))
        self.names = gallery.names and _in_torch(gallery.names)
        owners = (
            range(len(memory.references)) if memory.classes is None else memory.classes.tolist()
        )
        rows = [torch.tensor(row) for _, row in sorted(positions(owners).items())]
        self.table = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)

    def forward(self, embedding: Tensor, logits: Tensor | None = None) -> Tensor:
        if logits is None:
            scores = self.memory.logits(embedding)[:, self.table.clamp(min=0)]
            scores = scores.masked_fill(self.table < 0, -1e30)
            peak = scores.amax(-1)
            logits = peak + (scores - peak[..., None]).exp().sum(-1).log()
        if self.names:
            logits = logits + self.names.logits(embedding)
        return (logits / self.temperature).softmax(-1)[:, None]


def _in_torch(record: Any) -> Any:
    arrays = {key: value for key, value in vars(record).items() if isinstance(value, np.ndarray)}
    return replace(record, **{key: torch.tensor(value) for key, value in arrays.items()})


class Decoder(nn.Module):
    def __init__(self, head: Head) -> None:
        super().__init__()
        self.head = head

    def forward(self, embedding: Tensor) -> Tensor:
        decoded = self.head.decode(embedding)
        assert decoded is not None
        return decoded.logits.softmax(-1)


def _of_index(index: LiveIndex) -> Parts:
    snapshot = index.snapshot(read_ahead=False)
    with reading(index.path, at=snapshot.revision) as reader:
        graph, (gallery, classes) = reader.blob("graph"), read_scoring_gallery(reader)
        own_score = reader.blob("score")
        memory = read_whole_memory(reader) if own_score else gallery.memory
    if snapshot.manifest.scoring == "torch":
        raise FewvitError("The `score` of this index's head does not export to ONNX.")
    if not graph:
        raise FewvitError("This index's model does not export to ONNX: see `fewvit index info`.")
    if len(graph) + len(own_score) + gallery.memory.references.nbytes > MOST_BYTES:
        raise FewvitError("This index is too large for one ONNX file. Deploy the index itself.")
    spec, run = snapshot.manifest.build.graph_spec, graph_runner(graph)
    temperature = snapshot.manifest.calibration.temperature

    def expected(pixels: np.ndarray) -> np.ndarray:
        (ranking,) = gallery.rankings(run(pixels))
        return np.exp(log_softmax(ranking.logits / temperature))

    scorer = Scorer(gallery, temperature)
    labels = [classes[class_id].label for class_id in gallery.ids.tolist()]
    arrays = _arrays(memory, gallery)
    return Parts(
        graph, spec.preprocess, spec.precision, expected, scorer, labels, arrays, own_score
    )


def _arrays(memory: Memory, gallery: Gallery) -> dict[str, Any]:
    arrays = {"metric": memory.metric, "scale": memory.scale, "normalize": memory.normalize}
    if names := gallery.names:
        arrays |= {"name_references": names.references, "name_centre": names.centre}
    return arrays_of(memory) | arrays


@torch.no_grad()
def _of_model(model: Model) -> Parts:
    model = copy.deepcopy(model).cpu()
    decoded = model.head.decode(model(blank_pixels(model)))
    decoder = Decoder(model.head) if decoded else None

    @torch.no_grad()
    def expected(pixels: np.ndarray) -> np.ndarray:
        embedding = model(torch.from_numpy(pixels))
        return (decoder(embedding) if decoder else embedding).numpy()

    graph = compiler_for(model).graph()
    return Parts(
        graph, preprocess_of(model), "fp32", expected, decoder, decoded.symbols if decoded else ()
    )


def _samples(preprocess: Preprocess) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    blots = (Image.fromarray(rng.integers(256, size=(n, n, 3), dtype=np.uint8)) for n in (3, 8, 20))
    return [preprocess.pixels(blot)[None] for blot in blots]


def _verify(graph: bytes, parts: Parts, samples: list[np.ndarray]) -> float:
    session, worst = open_session(graph), 0.0
    for pixels in samples:
        exported, expected = session.run(None, {"pixels": pixels})[-1], parts.expected(pixels)
        difference = float(np.abs(exported - expected).max() / max(1, np.abs(expected).max()))
        if not difference <= TOLERANCE:
            raise FewvitError(
                f"The export differs from fewvit by {difference:.2g}, so none was written."
            )
        worst = max(worst, difference)
    return worst


def _write(
    folder: Path, config: dict[str, Any], graph: bytes, arrays: dict[str, Any] | None
) -> None:
    files = {"model.onnx": graph}
    if arrays:
        stream = io.BytesIO()
        np.savez(stream, **arrays)
        files["memory.npz"] = stream.getvalue()
    write_together(
        folder, {"config.json": json.dumps(config, indent=1, ensure_ascii=False).encode()} | files
    )
    if not arrays:
        (folder / "memory.npz").unlink(missing_ok=True)
