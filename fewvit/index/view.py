"""The reading side of an index: answers, kept current with the file. It needs no torch."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fewvit.answers import Candidate, Prediction
from fewvit.calibration.calibration import RIVALS, Calibration, familiarity
from fewvit.data.pixels import Preprocess
from fewvit.errors import FewvitError
from fewvit.heads.memory import project
from fewvit.heads.ranking import Gallery, Match, searchable
from fewvit.index import records
from fewvit.index.matcher import Matcher
from fewvit.index.search import nearest
from fewvit.index.store import Store, from_blobs, reading
from fewvit.runtime.embedder import Embedder, EmbedderSpec
from fewvit.runtime.embedding import Embedded
from fewvit.runtime.session import graph_runner
from fewvit.settings.options import Size
from fewvit.system.arrays import log_softmax
from fewvit.system.devices import choose_device, gpu_likely

if TYPE_CHECKING:
    from fewvit.models.model import Model

GPU_JOB = 500  # Images. For fewer, importing torch costs more than a GPU saves.
NEIGHBOUR_CLASSES = 5


class Neighbour(NamedTuple):
    path: str
    label: str
    thumbnail: bytes | None


class View:
    def __init__(self, path: Path, device: str) -> None:
        self.path, self._device = path, device
        self._lock = threading.RLock()
        self._revision: str | None = None
        self._matcher: Matcher | None = None
        self._embedders: dict[bool, Embedder] = {}
        self._model: Model | None = None
        self._built = self.get("built")

    def get(self, key: str) -> Any:
        with reading(self.path) as store:
            return store.get(key)

    def graph(self) -> bytes:
        with reading(self.path) as store:
            return store.blob("graph")

    def calibration(self) -> Calibration:
        return Calibration(**self.get("calibration"))

    def classes(self) -> dict[str, int]:
        with reading(self.path) as store:
            return records.class_sizes(store)

    def totals(self) -> tuple[int, int]:
        """Count the images and the classes."""
        with reading(self.path) as store:
            return store.one("SELECT count(*) FROM images"), store.one(
                "SELECT count(*) FROM classes"
            )

    def hashes(self) -> dict[str, set[str]]:
        with reading(self.path) as store:
            tables = {"enrolled": "images", "calibration": "probes"}
            return {
                k: {row[0] for row in store.run(f"SELECT hash FROM {v}")} for k, v in tables.items()
            }

    def model(self) -> Model:
        from fewvit.models.model import unpack

        with self._lock:
            if self._model is None:
                with reading(self.path) as store:
                    stored = store.get("model"), store.blob("weights")
                self._model = unpack(*stored).to(choose_device(self._device))
            return self._model

    def embedder(self, images: int) -> Embedder:
        """Return the stored graph on a CPU, and the torch model on a GPU."""
        consider = (
            images >= GPU_JOB and gpu_likely() if self._device == "auto" else self._device != "cpu"
        )
        on_gpu = consider and choose_device(self._device).type != "cpu"
        with self._lock:
            with reading(self.path) as store:
                if (built := store.get("built")) != self._built:
                    self._built, self._embedders, self._model = built, {}, None
                if on_gpu in self._embedders:
                    return self._embedders[on_gpu]
                stored, graph = store.get("embedder"), b"" if on_gpu else store.blob("graph")
            if graph:
                preprocess = Preprocess(Size(*stored["size"]), stored["fit"])
                self._embedders[on_gpu] = Embedder(
                    graph_runner(graph),
                    EmbedderSpec(stored["key"], preprocess, stored["precision"], "onnx"),
                )
            else:
                from fewvit.models.model import embedder_of

                self._embedders[on_gpu] = embedder_of(self.model())
            return self._embedders[on_gpu]

    def require_same_build(self, store: Store) -> None:
        """Vectors from the model of an earlier build would be nonsense in this one."""
        if store.get("built") != self._built:
            raise FewvitError(f"{self.path} was rebuilt with another model meanwhile. Try again.")

    def judge(self, result: Embedded, top: int) -> tuple[Prediction, float]:
        """Return the answer for an embedded image, and how familiar it is."""
        if result.error:
            return Prediction(path=result.path, error=result.error), -np.inf
        with self._current() as (store, matcher):
            calibration = Calibration(**store.get("calibration"))
            match = matcher.match(store, result.vector, max(top, 1 + RIVALS))
            ids, owners, vectors = self._enrolled(store, match, len(result.vector))
            closest = ids[_closest(matcher, result.vector, vectors, 1)[0]]
            path = store.one("SELECT path FROM images WHERE id = ?", int(closest))
        probabilities = np.exp(log_softmax(match.logits / calibration.temperature))
        order = match.best(max(top, 1 + RIVALS))
        similarities, winners = match.logits[order] / match.scale, owners == match.ids[order[0]]
        known = familiarity(similarities, result.vector, vectors[winners])[calibration.score]
        shortlist = None
        if calibration.cutoff is not None:
            length = max(1, int(np.count_nonzero(probabilities >= calibration.cutoff)))
            shortlist = tuple(match.labels[i] for i in match.best(length))
        prediction = Prediction(
            path=result.path,
            label=match.labels[order[0]],
            confidence=float(probabilities[order[0]]),
            top=tuple(Candidate(match.labels[i], float(probabilities[i])) for i in order[:top]),
            unknown=None if calibration.threshold is None else known < calibration.threshold,
            nearest=path,
            shortlist=shortlist,
        )
        return prediction, known

    def neighbours(self, vector: np.ndarray, count: int) -> list[Neighbour]:
        with self._current() as (store, matcher):
            ids, _, vectors = self._enrolled(store, matcher.match(store, vector), len(vector))
            query = (
                "SELECT path, label, thumbnail FROM images JOIN classes ON classes.id = class "
                "WHERE images.id = ?"
            )
            closest = ids[_closest(matcher, vector, vectors, count)].tolist()
            return [Neighbour(*store.run(query, image).fetchone()) for image in closest]

    def project(self, vectors: np.ndarray) -> np.ndarray:
        with self._current() as (_, matcher):
            return project(matcher.template, vectors)

    def whole_gallery(self) -> Gallery:
        with self._current() as (store, matcher):
            return records.whole_gallery(store, matcher.template)

    @contextmanager
    def _current(self) -> Iterator[tuple[Store, Matcher]]:
        """Yield a transaction, and the matcher of the revision that it sees."""
        with self._lock, reading(self.path) as store:
            self.require_same_build(store)
            if (revision := store.get("revision")) != self._revision or not self._matcher:
                if store.one("SELECT 1 FROM classes") is None:
                    raise FewvitError(
                        f"{self.path} has no classes. Add one with `fewvit index add`."
                    )
                self._matcher, self._revision = Matcher(store, self._matcher), revision
            yield store, self._matcher

    @staticmethod
    def _enrolled(
        store: Store, match: Match, width: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the ids, classes and embeddings of the likeliest classes' images."""
        rows = store.run(
            f"SELECT id, class, embedding FROM images WHERE class {records.IN_LIST} ORDER BY hash",
            records.as_list(match.ids[match.best(NEIGHBOUR_CLASSES)]),
        )
        ids, owners, blobs = zip(*rows, strict=True)
        return np.array(ids), np.array(owners), from_blobs(blobs, width)


def _closest(matcher: Matcher, vector: np.ndarray, enrolled: np.ndarray, count: int) -> np.ndarray:
    memory = matcher.template
    query, others = (searchable(memory, project(memory, v)) for v in (vector, enrolled))
    return nearest(query, others, count)
