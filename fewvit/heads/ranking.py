"""A memory with its classes' names, ready to score queries."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fewvit.heads.memory import Memory, project
from fewvit.system.arrays import unit

SCORES_AT_ONCE = 2**25


@dataclass(frozen=True)
class Match:
    """One query's logits for some classes."""

    ids: np.ndarray
    labels: Sequence[str]
    logits: np.ndarray
    scale: float

    def best(self, count: int) -> np.ndarray:
        """Return the positions of the highest logits, highest first."""
        count = min(count, len(self.logits))
        # The best of a sample bound the best of all from below, and leave few to sort.
        sample = self.logits[:: math.isqrt(len(self.logits) // count)]
        chosen = np.flatnonzero(self.logits >= np.partition(sample, -count)[-count])
        return chosen[np.argsort(-self.logits[chosen], kind="stable")[:count]]


class Gallery:
    def __init__(self, memory: Memory, ids: np.ndarray, labels: Sequence[str] = ()) -> None:
        self.memory, self.ids, self.labels = memory, ids, labels
        # Every metric is a dot product once the references' norms are dealt with, here and once.
        references, bias = searchable(memory, memory.references), memory.bias
        if memory.metric == "euclidean":
            bias = (0 if bias is None else bias) - memory.scale * np.einsum(
                "ij,ij->i", references, references
            )
        self._dot = Memory(references, memory.classes, "dot", memory.scale, bias)

    def distances(self, query: np.ndarray) -> np.ndarray:
        """Return the squared distance from a `searchable` query to each reference."""
        return np.square(self._dot.references - query).sum(1)

    def match(self, vector: np.ndarray) -> Match:
        return next(self.matches(vector[None]))

    def matches(self, vectors: np.ndarray) -> Iterator[Match]:
        memory = self.memory
        step = max(1, SCORES_AT_ONCE // len(memory.references))
        for start in range(0, len(vectors), step):
            queries = searchable(memory, project(memory, vectors[start : start + step]))
            if memory.metric == "euclidean":
                logits = (
                    self._dot.logits(2 * queries)
                    - memory.scale * np.square(queries).sum(1)[:, None]
                )
            else:
                logits = self._dot.logits(queries)
            yield from (Match(self.ids, self.labels, row, memory.scale) for row in logits)


def searchable(memory: Memory, projected: np.ndarray) -> np.ndarray:
    """Return vectors whose Euclidean neighbours are the memory's own."""
    return unit(projected) if memory.metric == "cosine" else projected
