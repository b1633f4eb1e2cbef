"""A large index's references at four bits a dimension, which put many candidates in order.

Reading a candidate's row from the file takes twenty times as long.
"""

from typing import NamedTuple, Self

import numpy as np
import safetensors.numpy

from fewvit.answering.codes import VECTORS_AT_ONCE, Estimates
from fewvit.arrays import in_blocks, squared_lengths
from fewvit.heads.memory import Memory
from fewvit.heads.ranking import searchable

MIDDLE = 7.5  # Of the sixteen levels.
ROWS_AT_ONCE = 512  # So that their floats stay in the CPU's cache.


class FineCodes(NamedTuple):
    """Reference i is near `centre + steps[i] * (levels - MIDDLE)`."""

    centre: np.ndarray
    levels: np.ndarray  # A byte's low half is for the first half of the dimensions.
    steps: np.ndarray
    squares: np.ndarray  # Of the distance from the centre, less what rounding adds to any distance.

    @classmethod
    def build(cls, memory: Memory) -> Self:
        blocks = in_blocks(memory.references, VECTORS_AT_ONCE)
        sums = [searchable(memory, block).sum(0) for block in blocks]
        centre = np.sum(sums, 0) / len(memory.references)
        parts = (_rounded(_even(searchable(memory, block) - centre)) for block in blocks)
        return cls(centre, *map(np.concatenate, zip(*parts, strict=True)))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(**safetensors.numpy.load(data))

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save(self._asdict())

    def estimate(self, query: np.ndarray, rows: np.ndarray) -> Estimates:
        offset = _even(query - self.centre)
        first, second = np.split(offset, 2)
        blocks = (self.levels[block] for block in in_blocks(rows, ROWS_AT_ONCE))
        sums = np.concatenate([(each & 15) @ first + (each >> 4) @ second for each in blocks])
        products = self.steps[rows] * (sums - MIDDLE * offset.sum())
        return Estimates.in_order(rows, offset @ offset - 2 * products + self.squares[rows])


def _rounded(offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    steps = np.abs(offsets).max(1, keepdims=True).clip(min=1e-20) / MIDDLE
    levels = np.rint(offsets / steps + MIDDLE).clip(0, 15)
    near = steps * (levels - MIDDLE)
    low, high = np.hsplit(levels.astype(np.uint8), 2)
    return low | high << 4, steps[:, 0], squared_lengths(near) - squared_lengths(near - offsets)


def _even(vectors: np.ndarray) -> np.ndarray:
    """Add a dimension of zeros to an odd number of them."""
    return np.pad(vectors, [(0, 0)] * (vectors.ndim - 1) + [(0, vectors.shape[-1] % 2)])
