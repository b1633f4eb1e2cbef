"""A finder: a graph from pixels to boxes, and how a picture of any size is taken through it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from fewvit.encoders.engine import Runner
from fewvit.images.boxes import Found, areas, centres, one_per_object
from fewvit.images.budget import room_for
from fewvit.images.decoding import open_image, upright_size
from fewvit.images.levels import Scale
from fewvit.images.sources import Box, ImageLike
from fewvit.threads import in_threads

MOST_PATCHES = 1800  # In one pass. Attention takes their square.
TILE = 32  # Patches along a side.
LEAST_SCORE = 0.05
SURE = 0.5  # A score.
MOST_OBJECTS = 1000
NEXT_TO_NOTHING = 0.15  # An average precision.
DECODED_SIDE = 3000  # A JPEG that is larger than its finder needs is decoded smaller, down to this.

Run = Callable[[np.ndarray], Found]  # It takes (height, width, 3) bytes.


@dataclass(frozen=True)
class Framing:
    """How large a finder sees things. Each side is the square root of an area, in pixels."""

    patch: int
    scene_side: float  # Of a typical training scene, as it came.
    zoom: float  # By which that scene is enlarged.
    object_side: float  # Of a typical object, once enlarged.
    longest_edge: float  # That nearly all enlarged objects stay under.

    def zooms(self, size: tuple[int, int]) -> list[float]:
        """List those worth trying on a picture, the cheapest first.

        One with other pixel counts than the training scenes may show the same field of view, or
        objects of the same size in pixels, or anything between.
        """
        same_view = self.zoom * self.scene_side / math.sqrt(math.prod(size))
        steps = int(abs(math.log2(same_view / self.zoom)) + 0.25)
        return sorted(np.geomspace(same_view, self.zoom, 1 + steps).tolist())


@dataclass(frozen=True)
class Finder:
    """Its record in an index. The held-out figures are null if no scene could be held out."""

    backbone: str
    revision: str | None
    precision: str
    graph: str  # Its SHA-256.
    framing: Framing
    scenes: int  # That it learned from, as are the boxes.
    boxes: int
    min_score: float
    held_out: int = 0  # Scenes.
    average_precision: float | None = None  # Of any object, at an overlap of 0.5.
    count_error: float | None = None  # As a share of the true objects.

    @property
    def has_learned_nothing(self) -> bool:
        return self.average_precision is not None and self.average_precision < NEXT_TO_NOTHING

    @classmethod
    def from_json(cls, framing: dict[str, Any], **rest: Any) -> "Finder":
        return cls(framing=Framing(**framing), **rest)


class Tile(NamedTuple):
    """A part of a grid of patches."""

    box: np.ndarray
    own: np.ndarray  # It answers for the objects whose centres lie in this box.

    def owns(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(((self.own[:2] <= points) & (points < self.own[2:])).all(-1))


class Sighting(NamedTuple):
    """The objects in a picture, before they are named."""

    size: tuple[int, int]
    boxes: list[Box]
    scores: list[float]
    crops: list[Image.Image]


@dataclass(frozen=True)
class Scanner:
    framing: Framing
    run: Run
    levels: Scale = None
    crop_side: int = 0  # A crop is shrunk, as long as its sides keep so many pixels.

    def sight(self, image: ImageLike, least_score: float) -> Sighting:
        size = upright_size(image)
        at_least = max(DECODED_SIDE, math.ceil(min(size) * self.framing.zooms(size)[-1]))
        with room_for(image, at_least):
            picture = open_image(image, at_least, self.levels)
            found = self.find(picture, size)
            found = found.where(found.scores >= least_score)
            boxes = [_whole_pixels(edges, size) for edges in found.boxes]
            crops = [self._cut(picture, box, picture.width / size[0]) for box in boxes]
        return Sighting(size, boxes, found.scores.tolist(), crops)

    def find(self, picture: Image.Image, size: tuple[int, int]) -> Found:
        """Look at each zoom in turn, and keep the surest look.

        Once objects of the usual size show, a closer look is first tried around the best of them.
        """
        looks, zooms = [], self.framing.zooms(size)
        look = partial(self._look, picture, size)
        while zooms:
            looks.append(found := look(zoom := zooms.pop(0)))
            sides = zoom * np.sqrt(areas(found.boxes[found.scores >= SURE]))
            if len(sides) and np.median(sides) > 0.6 * self.framing.object_side:
                point, best = centres(found.boxes)[0], found.scores[0]
                zooms = [each for each in zooms if (look(each, point).scores > best - 0.05).any()]
        return max(looks, key=lambda found: ((found.scores - SURE).clip(min=0) ** 4).sum())

    def _look(
        self, picture: Image.Image, size: tuple[int, int], zoom: float, at: np.ndarray | None = None
    ) -> Found:
        """Search all the picture, or the one tile `at` a point."""
        patch = self.framing.patch
        grid = np.maximum(1, np.round(np.multiply(size, zoom / patch))).astype(int)

        def in_tile(tile: Tile) -> Found:
            width, height = (tile.box[2:] - tile.box[:2]) * patch
            part = tile.box / np.tile(grid, 2) * np.tile(picture.size, 2)
            pixels = picture.resize((width, height), Image.Resampling.BICUBIC, tuple(part), 3)
            boxes, scores = self.run(np.asarray(pixels))
            boxes = boxes / patch + np.tile(tile.box[:2], 2)
            is_kept = tile.owns(centres(boxes)) & (scores >= LEAST_SCORE)
            boxes = (boxes / np.tile(grid, 2)).clip(0, 1) * np.tile(size, 2)
            return Found(boxes, scores).where(is_kept & (areas(boxes) >= 1))

        chosen = tiles(grid[0], grid[1], math.ceil(self.framing.longest_edge / patch))
        if at is not None:
            chosen = [next(tile for tile in chosen if tile.owns(at / size * grid))]
        return one_per_object(Found.joined(list(in_threads(in_tile, chosen))), MOST_OBJECTS)

    def _cut(self, picture: Image.Image, box: Box, scale: float) -> Image.Image:
        left, top, right, bottom = (edge * scale for edge in box)
        crop = picture.crop((int(left), int(top), math.ceil(right), math.ceil(bottom)))
        return crop.reduce(max(1, min(crop.size) // self.crop_side)) if self.crop_side else crop


def tiles(columns: int, rows: int, overlap: int) -> list[Tile]:
    """Neighbours both own a strip of one patch, so that no object falls between them."""
    if columns * rows <= MOST_PATCHES:
        return [Tile(np.array([0, 0, columns, rows]), np.array([-1, -1, 1, 1]) * np.inf)]
    overlap = min(max(overlap, 3), TILE // 2)
    pairs = product(_stretches(columns, overlap), _stretches(rows, overlap))
    edges = (np.transpose(pair).reshape(2, 4) for pair in pairs)
    return [Tile(box.astype(int), own) for box, own in edges]


def _stretches(length: int, overlap: int) -> list[tuple[float, float, float, float]]:
    """Along one side, return where each tile starts and ends, and where its own part does."""
    count = max(1, math.ceil((length - overlap) / (TILE - overlap)))
    side = math.ceil((length + (count - 1) * overlap) / count)
    starts = np.linspace(0, length - side, count).round()
    seams = [-np.inf, *((starts[1:] + starts[:-1] + side) / 2), np.inf]
    return [(at, at + side, seams[n] - 0.5, seams[n + 1] + 0.5) for n, at in enumerate(starts)]


def _whole_pixels(edges: np.ndarray, size: tuple[int, int]) -> Box:
    left, top = np.minimum(edges[:2].round(), np.subtract(size, 1)).astype(int).tolist()
    return Box(left, top, max(left + 1, round(edges[2])), max(top + 1, round(edges[3])))


def graph_run(runner: Runner) -> Run:
    return lambda pixels: Found(*runner.run(["boxes", "scores"], pixels[None]))
