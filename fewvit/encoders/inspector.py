"""An inspector: a graph from pixels to patches, and how a picture of any size goes through it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from PIL import Image

from fewvit.arrays import Array, unit
from fewvit.encoders.engine import Runner
from fewvit.images.resizing import border_colour
from fewvit.images.views import quarter_turns_of
from fewvit.threads import cores, in_threads

USUAL_PATCHES, MOST_PATCHES = 576, 6400  # Of one picture.
FEWEST_ACROSS = 16  # Patches, so that a strip keeps its detail.
MOST_SHRINKING = 2  # Of a picture's sides, until it has the most patches.
TILE, OVERLAP = 44, 4  # Patches along a side. Attention takes the square of a tile's area.
MOST_THREADS = 8

Pair = tuple[int, int]


class Patches(NamedTuple):
    """The directions of a picture's patches, or of some of them."""

    codes: np.ndarray  # (patches, width) signed bytes.
    grid: Pair  # The picture's columns and rows.
    size: Pair  # Its width and height, upright.
    is_whole: bool = True  # If so, the grid's come first, row by row. Any others are turned.

    @property
    def upright(self) -> np.ndarray:
        return self.codes[: math.prod(self.grid)]

    def only(self, rows: np.ndarray) -> "Patches":
        return self._replace(codes=self.codes[rows], is_whole=False)

    def to_bytes(self) -> bytes:
        shape = np.array([*self.grid, *self.size, self.is_whole])
        return safetensors.numpy.save({"codes": self.codes, "shape": shape})

    @classmethod
    def from_bytes(cls, data: bytes) -> "Patches":
        arrays = safetensors.numpy.load(data)
        columns, rows, width, height, is_whole = arrays["shape"].tolist()
        return cls(arrays["codes"], (columns, rows), (width, height), bool(is_whole))


def directions_of(codes: np.ndarray) -> np.ndarray:
    return unit(codes.astype(np.float32))


@dataclass(frozen=True)
class Inspector:
    """Its record in an index."""

    backbone: str
    revision: str | None
    precision: str
    graph: str  # Its SHA-256.
    patch: int  # Pixels along a side.

    def grid_for(self, size: Pair) -> Pair:
        """Return the columns and rows in which a picture of this size is seen."""
        usual, most = (
            math.sqrt(count / math.prod(size)) for count in (USUAL_PATCHES, MOST_PATCHES)
        )
        density = min(most, max(usual, FEWEST_ACROSS / min(size), 1 / MOST_SHRINKING / self.patch))
        width, height = size
        return max(1, round(width * density)), max(1, round(height * density))


def patch_threads() -> int:
    """One image is a long job, and a line waits for it, so its threads share it."""
    return min(cores(), MOST_THREADS)


@dataclass(frozen=True)
class PatchEngine:
    inspector: Inspector
    runner: Runner

    def least_side(self, size: Pair) -> int:
        return min(self.inspector.grid_for(size)) * self.inspector.patch * 3 // 2

    def pixels(self, picture: Image.Image, size: Pair) -> np.ndarray:
        """`size` is the file's own, which may have been decoded smaller."""
        columns, rows = self.inspector.grid_for(size)
        sides = columns * self.inspector.patch, rows * self.inspector.patch
        return np.asarray(picture.resize(sides, Image.Resampling.BICUBIC, reducing_gap=3))

    def patches(self, pixels: np.ndarray, size: Pair, turned: bool = False) -> Patches:
        """`turned` adds those of the picture at every eighth of a turn."""
        grids = [self._grid(each) for each in (_eighth_turns_of(pixels) if turned else [pixels])]
        rows, columns, width = grids[0].shape
        codes = np.concatenate([grid.reshape(-1, width) for grid in grids])
        return Patches(codes, (columns, rows), size)

    def _grid(self, pixels: np.ndarray) -> np.ndarray:
        patch = self.inspector.patch
        (tops, rows), (lefts, columns) = (tiling(np.arange(n // patch)) for n in pixels.shape[:2])

        def run(tile: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
            down, across = (slice(side[0] * patch, (side[-1] + 1) * patch) for side in tile)
            return self.runner.run(["patches"], pixels[None, down, across])[0][0]

        tiles = np.stack(list(in_threads(run, list(product(tops, lefts)))))
        return side_by_side(tiles, len(lefts))[rows][:, columns]


def tiling(places: Array) -> tuple[Array, Array]:
    """Cut the places 0, 1, 2, ... along one side into tiles that overlap. It traces to ONNX too.

    Return the places of each tile. With the tiles laid end to end, also say where each place then
    lies, in the tile whose middle is nearest.
    """
    length, step = places[-1] + 1, TILE - OVERLAP
    count = ((length - OVERLAP - 1) // step + 1).clip(min=1)
    side = (length + (count - 1) * OVERLAP - 1) // count + 1
    starts = places[:count] * (length - side) // (count - 1).clip(min=1)
    nearest = abs(2 * (places[:, None] - starts) + 1 - side).argmin(1)
    return starts[:, None] + places[:side], nearest * side + places - starts[nearest]


def side_by_side(tiles: Array, across: Array) -> Array:
    """Lay (tiles, rows, columns, width) out as one grid, with so many `across`."""
    _, rows, columns, width = tiles.shape
    laid = tiles.reshape(-1, across, rows, columns, width).swapaxes(1, 2)
    return laid.reshape(-1, across * columns, width)


def _eighth_turns_of(pixels: np.ndarray) -> Iterable[np.ndarray]:
    fill = tuple(map(int, border_colour(picture := Image.fromarray(pixels))))
    for each in (pixels, np.asarray(picture.rotate(45, Image.Resampling.BICUBIC, fillcolor=fill))):
        yield from (each, *quarter_turns_of(each))
