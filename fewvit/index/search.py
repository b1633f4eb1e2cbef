"""FAISS: exact neighbours, and compressed candidates for a large index."""

import sys
from typing import Any

import numpy as np

TRAINING_VECTORS = 20_000
DIMENSIONS_A_CODE = 4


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

    def __init__(self, index: Any) -> None:
        self._index = index

    @classmethod
    def build(cls, vectors: np.ndarray) -> "Compressed":
        """Compress vectors. Row i is found as i."""
        import faiss

        width = vectors.shape[1]
        codes = -(-width // (2 * DIMENSIONS_A_CODE)) * 2
        # A rotation spreads the variance evenly over the codes, and pads any width to fit them.
        rotation = faiss.RandomRotationMatrix(width, codes * DIMENSIONS_A_CODE)
        rotation.init(0)
        index = faiss.IndexPreTransform(
            rotation, faiss.IndexPQFastScan(codes * DIMENSIONS_A_CODE, codes, 4)
        )
        sample = np.random.default_rng(0).permutation(len(vectors))[:TRAINING_VECTORS]
        index.train(vectors[np.resize(sample, max(len(sample), 1024))])
        for start in range(0, len(vectors), 2**16):
            index.add(vectors[start : start + 2**16])
        return cls(index)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Compressed":
        import faiss

        return cls(faiss.deserialize_index(np.frombuffer(data, np.uint8)))

    def to_bytes(self) -> bytes:
        import faiss

        return faiss.serialize_index(self._index).tobytes()

    def __len__(self) -> int:
        return self._index.ntotal

    def search(self, query: np.ndarray, count: int) -> np.ndarray:
        rows = self._index.search(query[None], min(count, len(self)))[1][0]
        return rows[rows >= 0]
