"""Finding the augmentations that turn one class into another, as a mirror does to arrows.

The test looks at pixels. A pretrained backbone has learned to ignore these very changes.
"""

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

SIDE = 32  # Pixels.
MOST_PHOTOS, MOST_A_CLASS = 1000, 20
DIRECTIONS = 8
SEPARATE = 0.75  # The share of a class whose nearest photo must be a classmate, to begin with.
TURNED = 0.6  # The share of a class that a change must pass off as one other class.
AS_CLOSE = 1.5  # Times the distance between neighbours in that class.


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
