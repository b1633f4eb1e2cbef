"""FAISS: exact neighbours, and compressed candidates for a large index."""

import sys
from typing import Any

import numpy as np
import safetensors.numpy

from fewvit.threads import in_threads

TRAINING_VECTORS = 20_000
DIMENSIONS_A_CODE = 4
SHARD = 2**18  # Vectors. One core cannot read a long scan as fast as the memory can give it.


def nearest(query: np.ndarray, vectors: np.ndarray, count: int) -> np.ndarray:
    """Return the rows of `vectors` that are closest to one query, closest first."""
    count = min(count, len(vectors))
    if sys.platform == "darwin" and "torch" in sys.modules:
        # There FAISS and torch each bring an OpenMP runtime, and two can crash.
        return np.argsort(np.square(vectors - query).sum(1), kind="stable")[:count]
    import faiss

    return faiss.knn(query[None], vectors, count)[1][0]


class Compressed:
    """Four-bit product codes, scanned with SIMD. It only proposes; the core scores exactly."""

    def __init__(self, shards: list[Any]) -> None:
        self._shards = shards
        self._starts = np.cumsum([0, *(shard.ntotal for shard in shards)])

    @classmethod
    def build(cls, vectors: np.ndarray) -> "Compressed":
        """Compress vectors. Row i is found as i."""
        import faiss

        width = vectors.shape[1]
        codes = -(-width // (2 * DIMENSIONS_A_CODE)) * 2
        # A rotation spreads the variance evenly over the codes, and pads any width to fit them.
        rotation = faiss.RandomRotationMatrix(width, codes * DIMENSIONS_A_CODE)
        rotation.init(0)
        empty = faiss.IndexPreTransform(
            rotation, faiss.IndexPQFastScan(codes * DIMENSIONS_A_CODE, codes, 4)
        )
        sample = np.random.default_rng(0).permutation(len(vectors))[:TRAINING_VECTORS]
        empty.train(vectors[np.resize(sample, max(len(sample), 1024))])
        shards = []
        for part in np.array_split(vectors, -(-len(vectors) // SHARD)):
            shards.append(faiss.deserialize_index(faiss.serialize_index(empty)))
            shards[-1].add(part)
        return cls(shards)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Compressed":
        import faiss

        parts = safetensors.numpy.load(data)
        return cls([faiss.deserialize_index(parts[str(i)]) for i in range(len(parts))])

    def to_bytes(self) -> bytes:
        import faiss

        parts = map(faiss.serialize_index, self._shards)
        return safetensors.numpy.save({str(i): part for i, part in enumerate(parts)})

    def __len__(self) -> int:
        return int(self._starts[-1])

    def search(self, query: np.ndarray, count: int) -> np.ndarray:
        import faiss

        def scan(number: int) -> tuple[np.ndarray, np.ndarray]:
            shard = self._shards[number]
            (distances,), (rows,) = shard.search(query[None], min(count, shard.ntotal))
            return distances[rows >= 0], rows[rows >= 0] + self._starts[number]

        def scan_alone(number: int) -> tuple[np.ndarray, np.ndarray]:
            faiss.omp_set_num_threads(1)  # For this thread only.
            return scan(number)

        if len(self._shards) == 1:
            return scan(0)[1]
        found = in_threads(scan_alone, range(len(self._shards)))
        distances, rows = map(np.concatenate, zip(*found, strict=True))
        return rows[np.argsort(distances, kind="stable")[:count]]
