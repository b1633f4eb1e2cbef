"""FAISS: compressed references, which propose candidates in a large index."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.numpy

from fewvit.arrays import in_blocks
from fewvit.heads.memory import Memory
from fewvit.heads.ranking import searchable
from fewvit.threads import cores

TRAINING_VECTORS = 20_000
VECTORS_AT_ONCE = 2**15
DIMENSIONS_A_CODE = 4
STANDARD_ERRORS = 4
SHARD = 2**18  # Vectors. One core cannot read a long scan as fast as the memory can give it.


class Estimates(NamedTuple):
    """Some references' squared distances from a query, as codes have them, closest first."""

    rows: np.ndarray
    distances: np.ndarray

    @classmethod
    def in_order(cls, rows: np.ndarray, distances: np.ndarray) -> Self:
        order = np.argsort(distances, kind="stable")
        return cls(rows[order], distances[order])

    def closest(self, count: int) -> "Estimates":
        return Estimates(self.rows[:count], self.distances[:count])

    def by_row(self) -> dict[int, float]:
        return dict(zip(self.rows.tolist(), self.distances.tolist(), strict=True))


class Codes:
    """Four-bit product codes, scanned with SIMD. It only proposes; the core scores exactly."""

    def __init__(self, shards: list[Any]) -> None:
        self._shards = shards
        self._starts = np.cumsum([0, *(shard.ntotal for shard in shards)])

    @classmethod
    def build(cls, memory: Memory) -> "Codes":
        """Compress the `searchable` references. Reference i is found as i."""
        faiss = load_faiss()
        vectors = memory.references
        width = vectors.shape[1]
        codes = -(-width // (2 * DIMENSIONS_A_CODE)) * 2
        # A rotation spreads the variance evenly over the codes, and pads any width to fit them.
        rotation = faiss.RandomRotationMatrix(width, codes * DIMENSIONS_A_CODE)
        rotation.init(0)
        empty = faiss.IndexPreTransform(rotation, faiss.IndexPQFastScan(rotation.d_out, codes, 4))
        sample = np.random.default_rng(0).permutation(len(vectors))[:TRAINING_VECTORS]
        empty.train(searchable(memory, vectors[np.resize(sample, max(len(sample), 1024))]))
        shards = []
        for part in np.array_split(vectors, -(-len(vectors) // SHARD)):
            shards.append(faiss.deserialize_index(faiss.serialize_index(empty)))
            for block in in_blocks(part, VECTORS_AT_ONCE):
                shards[-1].add(searchable(memory, block))
        return cls(shards)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Codes":
        faiss = load_faiss()
        parts = safetensors.numpy.load(data)
        return cls([faiss.deserialize_index(parts[str(i)]) for i in range(len(parts))])

    def to_bytes(self) -> bytes:
        faiss = load_faiss()
        parts = map(faiss.serialize_index, self._shards)
        return safetensors.numpy.save({str(i): part for i, part in enumerate(parts)})

    def __len__(self) -> int:
        return int(self._starts[-1])

    def search(self, query: np.ndarray, count: int) -> Estimates:
        def scan(shard: Any, start: int) -> tuple[np.ndarray, np.ndarray]:
            (distances,), (rows,) = shard.search(query[None], min(count, shard.ntotal))
            return distances[rows >= 0], rows[rows >= 0] + start

        found = scanners(os.getpid()).map(scan, self._shards, self._starts)
        distances, rows = map(np.concatenate, zip(*found, strict=True))
        return Estimates.in_order(rows, distances).closest(count)


def could_miss(estimates: dict[int, float], exact: dict[int, float]) -> bool:
    """Say whether a row that was not proposed might be closer than all that were.

    Its estimate is at least their highest, and they show how far off an estimate can be.
    """
    errors = sorted(exact[row] - estimate for row, estimate in estimates.items() if row in exact)
    # Percentiles, because the true neighbour's own error is an outlier.
    low, middle, high = (errors[int(share * len(errors))] for share in (0.16, 0.5, 0.84))
    reach = STANDARD_ERRORS * (high - low) / 2
    return max(estimates.values()) + middle - reach < min(exact.values())


@cache
def scanners(process: int) -> ThreadPoolExecutor:
    """Return threads that outlive a query. A forked process inherits none, so it gets its own."""
    return ThreadPoolExecutor(cores(), initializer=load_faiss().omp_set_num_threads, initargs=(1,))


def load_faiss() -> Any:
    """On macOS it brings a second OpenMP runtime beside torch's, and crashes on several threads."""
    if sys.platform == "darwin":
        os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "TRUE")
    import faiss

    if sys.platform == "darwin":
        faiss.omp_set_num_threads(1)
    return faiss
