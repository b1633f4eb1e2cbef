"""Random changes to a batch of pixels, and finding those that turn one class into another.

That test looks at pixels. A pretrained backbone has learned to ignore these very changes.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fewvit.errors import log
from fewvit.settings import Settings
from fewvit.training.photos import Photos
from fewvit_episodes.sampler import positions

TURNS = 4
SIDE = 32  # Pixels.
MOST_PHOTOS, MOST_A_CLASS = 1000, 20
DIRECTIONS = 8
SEPARATE = 0.75  # The share of a class whose nearest photo must be a classmate, to begin with.
TURNED = 0.6  # The share of a class that a change must pass off as one other class.
AS_CLOSE = 1.5  # Times the distance between neighbours in that class.


def turn(pixels: Tensor, turns: np.ndarray) -> Tensor:
    """Give each image so many quarter turns. From 4 on, it is then mirrored."""
    result = torch.empty_like(pixels)
    for count, rows in positions(turns.tolist()).items():
        turned = pixels[rows].rot90(count % TURNS, (1, 2))
        result[rows] = turned.flip(2) if count >= TURNS else turned
    return result


def turned_labels(labels: Sequence[str], turns: int) -> list[str]:
    """Return the labels as they are, and then those of each further turn."""
    return [f"{label} (turn {k})" if k else label for k in range(turns) for label in labels]


def join(pixels: Tensor, labels: np.ndarray, chance: float, seed: int) -> Tensor:
    """Make up classes: put each image of some classes beside, above or over one of the next class.

    Classes must have equally many images. It suits characters, where more classes is what helps.
    """
    rng = np.random.default_rng(seed)
    table = np.argsort(labels, kind="stable").reshape(labels.max() + 1, -1)
    partners = np.empty_like(labels)
    partners[table] = np.roll(table, 1, axis=0)
    first = pixels.permute(0, 3, 1, 2).float()
    second, paper = first[partners], first[..., :1, :1]
    layouts = [
        functional.avg_pool2d(torch.cat([first, second], 2), (2, 1)),
        functional.avg_pool2d(torch.cat([first, second], 3), (1, 2)),
        torch.where((first - paper).abs() > (second - paper).abs(), first, second),
        first,
    ]
    chosen = rng.choice(4, len(table), p=[chance / 4, chance / 4, chance / 2, 1 - chance])
    return torch.stack(layouts)[chosen[labels], np.arange(len(labels))].permute(0, 2, 3, 1)


def augment(pixels: Tensor, settings: Settings, seed: int) -> Tensor:
    """Take (images, height, width, 3) bytes, and return floats on the same scale."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(*shape: int) -> Tensor:
        """From -1 to 1, one set an image."""
        values = torch.rand(len(pixels), *shape, generator=generator) * 2 - 1
        return values.to(pixels.device, non_blocking=True)

    def chance(probability: float) -> Tensor:
        return uniform(1, 1, 1) < 2 * probability - 1

    images = pixels.permute(0, 3, 1, 2).float()
    height, width = images.shape[2:]
    zoom = (1 - (1 - settings.crop) * uniform(1).abs()).sqrt()
    angle = uniform() * math.radians(settings.rotate)
    # The grid runs from -1 to 1 on both sides, so a true rotation must undo the aspect ratio.
    cos, sin, aspect = angle.cos(), angle.sin(), width / height
    linear = torch.stack([cos, -sin / aspect, sin * aspect, cos], dim=1).view(-1, 2, 2)
    linear = (linear + uniform(2, 2) * settings.skew) * zoom[..., None]
    if settings.mirror and not settings.turns:
        linear[:, :, 0] *= uniform(1).sign()
    shift = uniform(2) * (1 - zoom + 2 * settings.shift)
    matrix = torch.cat([linear, shift[..., None]], dim=2)
    grid = functional.affine_grid(matrix, list(images.shape), align_corners=False)
    if settings.warp:
        field = functional.interpolate(uniform(2, 4, 4), (height, width), mode="bicubic")
        grid = grid + field.permute(0, 2, 3, 1) * settings.warp
    images = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)

    if settings.blur:
        reach = max(1, min(height, width) // 24)
        soft = images
        for _ in range(2):
            soft = functional.avg_pool2d(soft, 2 * reach + 1, 1, reach, count_include_pad=False)
        images = images.lerp(soft, chance(settings.blur) * uniform(1, 1, 1).abs())
    if settings.recolor:
        shuffled = images.gather(1, uniform(3, 1, 1).argsort(1).expand_as(images))
        images = torch.where(chance(settings.recolor), shuffled, images)
        images = torch.where(chance(settings.recolor), 255 - images, images)
    if settings.jitter:
        mean = images.mean((1, 2, 3), keepdim=True)
        contrast, brightness = (1 + uniform(1, 1, 1) * settings.jitter for _ in range(2))
        images = images * (contrast * brightness) + mean * (1 - contrast) * brightness
        images = images.clamp(0, 255)
    return images.permute(0, 2, 3, 1)


class Change(NamedTuple):
    """The strongest that a setting can do to (images, 3, height, width) values from 0 to 1."""

    setting: str
    off: Any
    apply: Callable[[Tensor], Tensor]
    undo: Callable[[Tensor], Tensor] | None = None  # Without one, it undoes itself.


def without_harm(
    settings: Settings, chosen: Collection[str], photos: Photos, numbers: Sequence[int]
) -> Settings:
    """Turn off what would merge two of these examples' classes, or warn if it was `chosen`."""
    by_label = positions(photos.examples[number].label for number in numbers)
    samples = {
        label: places[:MOST_A_CLASS] for label, places in by_label.items() if len(places) > 2
    }
    rows = [numbers[place] for places in samples.values() for place in places][:MOST_PHOTOS]
    labels, classes = np.unique([photos.examples[row].label for row in rows], return_inverse=True)
    if len(labels) < 2:
        return settings
    images = torch.cat([_small(photos.pixels.get(np.array([row]))) for row in rows])
    judges = [Judge(describe, images, torch.tensor(classes)) for describe in (_layout, _edges)]
    found: set[str] = set()
    for name, off, apply, undo in _changes(settings):
        there, back = apply(images).clamp(0, 1), (undo or apply)(images).clamp(0, 1)
        pair = next((pair for judge in judges for pair in judge.swapped(there, back)), None)
        if pair is None or name in found:
            continue
        found.add(name)
        first, second = labels[pair].tolist()
        harm, flag = f"makes {first!r} look like {second!r}", f"-o {name}={str(off).lower()}"
        if name in chosen:
            log.warning(f"Option {name} {harm}, so training will confuse them. Give {flag}.")
        else:
            log.warning(f"Turning {name} off ({flag}), since it {harm}.")
            settings = replace(settings, **{name: off})
    return settings


def _changes(settings: Settings) -> Iterator[Change]:
    if settings.mirror and not settings.turns:
        yield Change("mirror", False, lambda rgb: rgb.flip(3))
    if settings.jitter:
        darker, lighter = 1 - settings.jitter, 1 + settings.jitter
        yield Change("jitter", 0.0, lambda rgb: rgb * darker, lambda rgb: rgb / max(darker, 0.01))
        yield Change("jitter", 0.0, lambda rgb: rgb * lighter, lambda rgb: rgb / lighter)
    if settings.recolor:
        yield Change("recolor", 0.0, lambda rgb: rgb.roll(1, 1), lambda rgb: rgb.roll(-1, 1))
        yield Change("recolor", 0.0, lambda rgb: rgb.flip(1))
        yield Change("recolor", 0.0, lambda rgb: 1 - rgb)
    if settings.rotate >= 90:
        yield Change(
            "rotate", 0.0, lambda rgb: rgb.rot90(1, (2, 3)), lambda rgb: rgb.rot90(3, (2, 3))
        )


class Judge:
    """Names images by their nearest neighbour among the unchanged ones, under one description."""

    def __init__(
        self, describe: Callable[[Tensor], Tensor], images: Tensor, classes: Tensor
    ) -> None:
        self._describe, self._plain, self._classes = describe, describe(images), classes
        self._members = functional.one_hot(classes).float()
        self._sizes = self._members.sum(0)
        distances, named = self._nearest(images)
        self._reach = AS_CLOSE * (distances @ self._members) / self._sizes
        self._separate = ((named == classes).float() @ self._members) / self._sizes >= SEPARATE

    def swapped(self, there: Tensor, back: Tensor) -> list[list[int]]:
        """Return pairs of separate classes that pass for each other under a change and its undoing.

        One way is not enough: darken anything, and it is nearest to the darkest class.
        """
        both_ways = self._turned(there) & self._turned(back).T
        return (both_ways & self._separate & self._separate[:, None]).nonzero().tolist()

    def _turned(self, changed: Tensor) -> Tensor:
        """Mark where the row's class now passes for the column's."""
        distances, named = self._nearest(changed)
        passes = self._members.new_zeros(self._members.shape)
        passes[torch.arange(len(named)), named] = (distances <= self._reach[named]).float()
        return (self._members.T @ passes / self._sizes[:, None]).fill_diagonal_(0) >= TURNED

    def _nearest(self, images: Tensor) -> tuple[Tensor, Tensor]:
        gaps = torch.cdist(self._describe(images).double(), self._plain.double())
        distances, rows = gaps.fill_diagonal_(torch.inf).min(1)
        return distances.float() + 1e-6, self._classes[rows]


def _small(pixels: Tensor) -> Tensor:
    return functional.adaptive_avg_pool2d(pixels.permute(0, 3, 1, 2) / 255, SIDE)


def _layout(images: Tensor) -> Tensor:
    """Which colour is where."""
    return functional.adaptive_avg_pool2d(images, 8).flatten(1)


def _edges(images: Tensor) -> Tensor:
    """Which way the edges face, wherever they are."""
    down, across = torch.gradient(images.mean(1), dim=(1, 2))
    angles = torch.arange(DIRECTIONS).view(-1, 1, 1) * 2 * torch.pi / DIRECTIONS
    facing = (across[:, None] * angles.cos() + down[:, None] * angles.sin()).clamp(min=0)
    return functional.normalize(facing.pow(4).sum((2, 3)).sqrt())
