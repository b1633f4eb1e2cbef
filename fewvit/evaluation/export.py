"""`fewvit.export`: one ONNX graph from pixels to answers, checked against fewvit."""

import copy
import io
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fewvit.answering.live import LiveIndex
from fewvit.answering.search import read_scoring_gallery
from fewvit.encoders.encoder import Encoder, by_graph
from fewvit.encoders.ensemble import Embedded, Ensemble
from fewvit.encoders.finder import MOST_PATCHES, TILE, Finder
from fewvit.encoders.graphs import chained, image_by_image, over_quarter_turns, side_by_side
from fewvit.encoders.onnx_runtime import open_session, score_runner
from fewvit.encoders.precision import MOST_BYTES
from fewvit.encoders.quantization import with_unsigned_weights
from fewvit.errors import FewvitError
from fewvit.evaluation.export_parts import PartsExport
from fewvit.evaluation.subject import Source, open_either
from fewvit.files import PathLike, write_together
from fewvit.heads.memory import arrays_of
from fewvit.heads.registry import HeadLike
from fewvit.images.boxes import SAME_OBJECT
from fewvit.images.drawings import drawing
from fewvit.images.levels import Levels
from fewvit.images.resizing import PADDING
from fewvit.index import Index
from fewvit.networks.exporting import VERDICTS, Decoder, Limits, MemoryScorer, traced
from fewvit.networks.model import Model
from fewvit.networks.network import Network
from fewvit.options import Size
from fewvit.outputs import claim_folder, is_json_of_kind
from fewvit.store.connection import reading
from fewvit.store.memories import read_whole_memory
from fewvit.store.reader import Reader
from fewvit.store.schema import ClassRow

MARK = "fewvit export"
TOLERANCE = 1e-3
SAMPLES = 3
AXES = {"embedding": 2, "probabilities": 3, "heat": 3} | dict.fromkeys(VERDICTS, 1)


@dataclass
class Export:
    graph: bytes
    ensemble: Ensemble  # What fewvit itself embeds with.
    finish: Callable[[Embedded], dict[str, Any]]  # And what it goes on to, by the graph's outputs.
    labels: list[str] = field(default_factory=list)
    arrays: dict[str, Any] = field(default_factory=dict)  # An index's memory.
    own_score: bool = False
    finder: Finder | None = None
    finder_graph: bytes = b""
    parts: PartsExport | None = None

    @property
    def size(self) -> Size:
        return self.parts.size if self.parts else self.ensemble.encoders[0].preprocess.size


def export(
    source: Source, out: PathLike, *, head: HeadLike = None, force: bool = False
) -> dict[str, Any]:
    """Write model.onnx, an index's memory.npz, any finder.onnx, and the config that it returns."""
    with claim_folder(out, force, _is_export) as output:
        opened = open_either(source, head, "cpu")
        if isinstance(opened, Index):
            made = _of_index(opened._live.as_exported())
        else:
            made = _of_model(copy.deepcopy(opened).cpu())
        main, made.graph = made.ensemble.encoders[0], image_by_image(made.graph, AXES)
        levels = main.preprocess.levels
        config = {
            "kind": MARK,
            "format": 1,
            "height": made.size.height,
            "width": made.size.width,
            "fit": main.preprocess.fit,
            "padding": PADDING,
            "levels": levels[:2] if isinstance(levels, Levels) else None,
            "precision": "int8" if main.precision == "int8" else "fp32",
            "largest_difference": _verify(made, main),
            "own_score": made.own_score,
            "finder": made.finder and _finder_config(made.finder),
            "patch": made.parts and made.parts.inspector.patch,
            "labels": made.labels,
        }
        text = json.dumps(config, indent=1, ensure_ascii=False)
        files = {"config.json": text.encode(), "model.onnx": made.graph}
        if made.arrays:
            np.savez(stream := io.BytesIO(), **made.arrays)
            files["memory.npz"] = stream.getvalue()
        if made.finder:
            files["finder.onnx"] = with_unsigned_weights(made.finder_graph)
        output.require_free()
        write_together(output.path, files)
        for name in {"memory.npz", "finder.onnx"} - files.keys():
            (output.path / name).unlink(missing_ok=True)
    return config


def _finder_config(finder: Finder) -> dict[str, float]:
    limits = {"min_score": finder.min_score, "same_object": SAME_OBJECT, "tile": TILE}
    return asdict(finder.framing) | limits | {"most_patches": MOST_PATCHES}


def _is_export(folder: Path) -> bool:
    return is_json_of_kind(folder / "config.json", MARK)


def _of_index(index: LiveIndex) -> Export:
    snapshot = index.snapshot(read_ahead=False)
    build, calibration = snapshot.manifest.build, snapshot.manifest.calibration
    with reading(index.path, at=snapshot.revision) as reader:
        graphs = {name: reader.blob(f"{name}/graph") for name in by_graph(build.encoders)}
        (gallery, classes), score = read_scoring_gallery(reader), reader.blob("score")
        finder = reader.manifest.finder, reader.blob("finder/graph")
        memory = read_whole_memory(reader) if score else gallery.memory
        limits = _limits(reader, [classes[class_id] for class_id in gallery.all_ids.tolist()])
        parts = PartsExport.read(reader, gallery.ids.tolist())
    if snapshot.manifest.scoring == "torch":
        raise FewvitError("The `score` of this index's head does not export to ONNX.")
    if not all(graphs.values()):
        raise FewvitError("This index's model does not export to ONNX: see `fewvit index info`.")
    size = sum(map(len, [*graphs.values(), score])) + limits.photos.nbytes
    size += len(parts.graph) + sum(each.nbytes for each in parts.good.codes) if parts else 0
    if size + gallery.memory.references.nbytes > MOST_BYTES:
        raise FewvitError("This index is too large for one ONNX file. Deploy the index itself.")
    graph = with_unsigned_weights(side_by_side(build.encoders, graphs))
    graph = over_quarter_turns(graph) if build.any_angle else graph
    values = {"embedding": np.ones((1, build.dimensions), np.float32)}
    if score:
        values["logits"] = score_runner(score)(values["embedding"])
        graph = chained(graph, score, {"embedding": "query"}, "head/", list(values))

    def finish(image: Embedded) -> dict[str, Any]:
        (ranking,) = gallery.rankings(image.vectors[:1])
        probabilities = np.exp(ranking.log_probabilities(calibration.temperature))
        (answer,) = snapshot.answers([image], top=1)
        return {"probabilities": probabilities, "familiarity": answer.prediction.familiarity}

    arrays = {"metric": memory.metric, "scale": memory.scale, "normalize": memory.normalize}
    if names := gallery.names:
        arrays |= {"name_references": names.references, "name_centre": names.centre}
    if parts:
        graph = parts.around(graph, MemoryScorer(gallery, limits), values)
    else:
        gives = ["probabilities", *VERDICTS]
        graph = _followed_by(graph, MemoryScorer(gallery, limits), values, gives)
    labels = [classes[class_id].label for class_id in gallery.all_ids.tolist()]
    ensemble, arrays = index.ensemble(build), arrays_of(memory) | arrays
    return Export(graph, ensemble, finish, labels, arrays, bool(score), *finder, parts)


def _limits(reader: Reader, classes: Sequence[ClassRow]) -> Limits:
    calibration = reader.manifest.calibration
    thresholds = [reader.manifest.threshold_of(row) for row in classes]
    photos = list(reader.photos()) if calibration.score == "image" else []
    numbers = {row.id: number for number, row in enumerate(classes)}
    return Limits(
        calibration.temperature,
        calibration.score,
        np.array([-np.inf if each is None else each for each in thresholds], np.float32),
        np.array([calibration.certainty_needed(row.id) for row in classes], np.float32),
        reader.vectors([photo.id for photo in photos])[:, 0],
        np.array([numbers[photo.class_id or 0] for photo in photos], np.int64),
    )


def _of_model(model: Model) -> Export:
    graph, ensemble = Network(model).compiler(["embedding"]).graph(), model.ensemble(cached=False)
    if (reading := model.reading()) is None:
        return Export(graph, ensemble, lambda image: {"embedding": image.vectors})
    decoder = Decoder(model.head)
    values = {"embedding": model.blank_vector()[None].numpy()}
    return Export(
        _followed_by(graph, decoder, values, ["probabilities"]),
        ensemble,
        lambda image: {"probabilities": decoder.probabilities(image.vectors)},
        list(reading.symbols),
    )


def _followed_by(
    graph: bytes, last: MemoryScorer | Decoder, values: dict[str, np.ndarray], gives: list[str]
) -> bytes:
    links = {name: f"{name}_in" for name in values}
    scoring = traced(last, {links[name]: value for name, value in values.items()}, gives)
    return chained(graph, scoring, links, "scoring/", ["embedding", *gives])


def _verify(made: Export, main: Encoder) -> float:
    images = [drawing(number, made.size) for number in range(SAMPLES)]
    preprocess, session = replace(main.preprocess, size=made.size), open_session(made.graph)
    pixels = np.stack([preprocess.pixels(preprocess.open(image)) for image in images])
    embedded = list(made.ensemble.for_naming().embed(images, keep=False))
    if engine := made.ensemble.patch_engine:  # The graph resizes for naming, and rounds otherwise.
        (vectors,) = session.run(["embedding"], {"pixels": pixels})
        for image, own, vector in zip(embedded, pixels, vectors, strict=True):
            image.vectors, image.patches = vector[None], engine.patches(own, made.size[::-1])
    results, differences = list(map(made.finish, embedded)), []
    outputs = session.run(names := [*results[0]], {"pixels": pixels})
    for name, exported in zip(names, outputs, strict=True):
        expected = np.reshape([result[name] for result in results], exported.shape)
        differences.append(np.abs(exported - expected).max() / max(1, np.abs(expected).max()))
    if not (worst := float(np.max(differences))) <= TOLERANCE:
        raise FewvitError(f"The export differs from fewvit by {worst:.2g}, so none was written.")
    return worst
