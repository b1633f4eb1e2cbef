"""A memory with its classes' ids, ready to score queries."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from fewvit.arrays import Array, all_finite, log_softmax, squared_lengths, unit
from fewvit.heads.memory import InvalidMemoryError, Memory, project
from fewvit.heads.names import Names, NamesAlone
from fewvit.heads.support import Support

SCORES_AT_ONCE = 2**20
SCORES_IN_BULK = 2**25
LEAD_CLASSES = 16
RIVALS = 5
PATCHES = "patches"  # The score of familiarity in an index that inspects.
LIKENESS_SHARE = 0.4  # In an answer's certainty.
ZERO_SHOT_SCALE = 16.0  # It stands for the lead, and makes names as sharp as SigLIP's own are.

Score = Callable[[np.ndarray], np.ndarray]  # A head's own, of each query by itself.


@dataclass(frozen=True)
class Ranking:
    """Some queries' logits for the same classes."""

    rows: slice  # Where these queries stand among those that were asked.
    ids: np.ndarray
    logits: np.ndarray  # (queries, classes)
    scale: float
    names_only: int = 0  # So many of the last classes have no photos.
    unscored: np.ndarray | None = None  # A large index's estimates of further classes' logits.

    def log_probabilities(self, temperature: float) -> np.ndarray:
        logits = self.logits if self.unscored is None else np.hstack([self.logits, self.unscored])
        return log_softmax(logits / temperature)[:, : len(self.ids)]

    def of_photos(self) -> "Ranking":
        """Leave out the classes that have no photos."""
        count = len(self.ids) - self.names_only
        return replace(self, ids=self.ids[:count], logits=self.logits[:, :count], names_only=0)

    def best(self, count: int) -> np.ndarray:
        """Return the positions of each query's highest logits, highest first: (queries, count)."""
        if not (count := min(count, len(self.ids))):
            return np.empty((len(self.logits), 0), int)
        lowest = np.partition(self.logits, -count, axis=1)[:, -count]
        # Ties can let more than `count` through. The earlier class wins them.
        queries, places = np.nonzero(self.logits >= lowest[:, None])
        order = np.lexsort((-self.logits[queries, places], queries))
        starts = np.searchsorted(queries, np.arange(len(self.logits)))
        return places[order[starts[:, None] + np.arange(count)]]


class Gallery:
    """If a head has its own `score`, that answers, and the memory only says where photos lie."""

    def __init__(self, memory: Memory, ids: np.ndarray, score: Score | None = None) -> None:
        self.memory, self.ids, self.score = memory, ids, score
        self.names: Names | None = None
        self.names_alone: NamesAlone | None = None
        # Every metric is a dot product once the references' lengths are dealt with, here and once.
        references = np.ascontiguousarray(memory.references)  # As a file's are: it sways rounding.
        squares = squared_lengths(references)
        scale, bias = memory.scale, memory.bias
        if memory.metric == "cosine":
            scale = memory.scale / np.sqrt(squares.clip(min=1e-24))
        elif memory.metric == "euclidean":
            scale = np.full_like(squares, 2 * memory.scale)
            bias = (0 if bias is None else bias) - memory.scale * squares
        self._dot = Memory(references, memory.classes, "dot", scale, bias)

    @classmethod
    def without_photos(cls, width: int) -> "Gallery":
        memory = Memory(np.empty((0, width), np.float32), metric="cosine", scale=ZERO_SHOT_SCALE)
        return cls(memory, np.empty(0, int))

    @property
    def all_ids(self) -> np.ndarray:
        """The classes in the order of the logits. `ids` are those with photos."""
        return np.append(self.ids, self.names_alone.ids) if self.names_alone else self.ids

    @property
    def owners(self) -> list[int]:
        """The id of each reference's class."""
        classes = self.memory.classes
        return (self.ids if classes is None else self.ids[classes]).tolist()

    def rankings(self, vectors: np.ndarray, in_bulk: bool = False) -> Iterator[Ranking]:
        """Score embeddings, block by block.

        Each is multiplied by itself, so that not even its last bit depends on its neighbours.
        `in_bulk` gives that up, and is many times as fast for a large memory.
        """
        at_once = SCORES_IN_BULK if in_bulk else SCORES_AT_ONCE
        ids = self.all_ids
        step = max(1, at_once // max(len(self.memory.references), len(ids)))
        for start in range(0, len(vectors), step):
            rows = slice(start, start + step)
            block = vectors[rows]
            logits = self.score(block) if self.score else self._by_rule(block, in_bulk)
            logits = self.with_names(logits, block)
            if not all_finite(logits):
                raise InvalidMemoryError("The scores overflow or are NaN. Lower the head's scale.")
            yield Ranking(rows, ids, logits, self.memory.scale, len(ids) - len(self.ids))

    def with_names(self, logits: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        if self.names:
            logits += self.names.logits(vectors[:, None])[:, 0]
        return self.names_alone.appended(logits, vectors) if self.names_alone else logits

    def _by_rule(self, vectors: np.ndarray, in_bulk: bool) -> np.ndarray:
        if in_bulk:
            queries = searchable(self.memory, project(self.memory, vectors))
        else:
            queries = locate(self.memory, vectors)
        logits = self._dot.logits(queries) if in_bulk else self._dot.logits(queries[:, None])[:, 0]
        if self.memory.metric == "euclidean":
            logits -= self.memory.scale * np.square(queries).sum(1, keepdims=True)
        return logits


def familiarity(ranked: Array) -> dict[str, Array]:
    """Score how known some images look, from each one's highest similarities in order.

    A stranger that resembles a whole family of classes is as close to the runners-up as to the
    winner. `contrast` takes off half of that shared likeness, and so stays an absolute score.
    """
    best, rivals = ranked[:, 0], ranked[:, 1 : 1 + RIVALS]
    shared = rivals.sum(1) / max(1, int(rivals.shape[1]))
    return {"contrast": best - shared / 2, "similarity": best}


def certainty(ranked: Array, known: Array, score: str) -> Array:
    """Score how safe some answers are, from their highest similarities and their familiarity.

    The winner's lead over the runner-up shows most errors, and its likeness shows strangers. An
    inspected part's patches show both.
    """
    if score == PATCHES:
        return known
    likeness = known if score == "image" else ranked[:, 0]
    return ranked[:, 0] - ranked[:, :2][:, -1] + LIKENESS_SHARE * likeness


def lead_of(gallery: Gallery, support: Support) -> float:
    """Return how far a class's mean photo puts it ahead of the average rival.

    It says how large a memory's logits are, whatever its metric and scale.
    """
    if (classes := len(gallery.ids)) < 2:
        return 0.0
    some = np.unique(np.linspace(0, classes - 1, LEAD_CLASSES).astype(int))
    means = np.stack([support.vectors_of(number).mean(0) for number in some])
    leads = [
        ranking.logits[np.arange(len(ranking.logits)), some[ranking.rows]] - ranking.logits.mean(1)
        for ranking in map(Ranking.of_photos, gallery.rankings(means, in_bulk=True))
    ]
    return abs(float(np.concatenate(leads).mean())) * classes / (classes - 1)


def locate(memory: Memory, embeddings: np.ndarray) -> np.ndarray:
    """Map embeddings, each by itself, to where they lie among the `searchable` references.

    It keeps out of BLAS, whose threads would spin on the cores that embed the next images.
    """
    return searchable(memory, project(memory, embeddings, _row_by_row))


def _row_by_row(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return np.einsum("ij,jk->ik", np.ascontiguousarray(rows), np.ascontiguousarray(matrix))


def logits_at(memory: Memory, squares: np.ndarray) -> np.ndarray:
    """Return the logits of `searchable` references at these squared distances from a query."""
    return memory.scale * (1 - squares / 2 if memory.metric == "cosine" else -squares)


def searchable(memory: Memory, projected: np.ndarray) -> np.ndarray:
    """Return vectors whose Euclidean neighbours are the memory's own."""
    return unit(projected) if memory.metric == "cosine" else projected
