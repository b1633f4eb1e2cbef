"""Example numbers -> what the trainable part of the model takes."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fewvit.arrays import in_blocks
from fewvit.heads.records import Tokens
from fewvit.networks.devices import autocast
from fewvit.networks.model import Model
from fewvit.training.augment import augment, join, turn
from fewvit.training.photos import Rows
from fewvit_episodes import Draw

FEWEST_PATCHES = 128  # With fewer, a picture cannot spare any.


def seed_from(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


class LiveFeed:
    """Freshly augmented pixels. Number `i + k * images` is image i under turn k."""

    def __init__(self, model: Model, pixels: Rows) -> None:
        self._model, self._pixels = model, pixels

    def plain(self, numbers: np.ndarray) -> Tensor:
        return self._to_device(self._pixels.get(numbers))

    def augmented(self, draw: Draw, episode: int) -> Tensor:
        """Return the inputs of the support, and then of the queries."""
        settings = self._model.settings
        turns, rows = np.divmod(np.append(draw.support, draw.query), len(self._pixels.filled))
        pixels = turn(self.plain(rows), turns) if settings.turns else self.plain(rows)
        if settings.join:
            labels = np.append(draw.support_labels, draw.query_labels)
            pixels = join(pixels, labels, settings.join, seed_from(settings.seed, 4, episode))
        return augment(pixels, settings, seed_from(settings.seed, 1, episode))

    def tokens(self, inputs: Tensor) -> Tokens:
        return self._model.backbone(inputs)

    def _to_device(self, values: Tensor) -> Tensor:
        device = self._model.device
        # From pinned memory the copy overlaps the previous step, which the GPU is still running.
        pinned = device.type == "cuda"
        return (values.pin_memory() if pinned else values).to(device, non_blocking=pinned)


class CachedFeed(LiveFeed):
    """The frozen trunk's output for a few seeded views of each image, computed on first use."""

    def __init__(self, model: Model, pixels: Rows, folder: Path | None) -> None:
        super().__init__(model, pixels)
        with torch.no_grad():
            shape = model.backbone.trunk(model.blank_pixels()).shape[1:]
        self._states = Rows(len(pixels.filled) * model.settings.views, shape, np.float16, folder)

    def augmented(self, draw: Draw, episode: int) -> Tensor:
        settings, numbers = self._model.settings, np.append(draw.support, draw.query)
        # A new view every few epochs, so that a short run is not all trunk.
        epochs = episode * len(numbers) // len(self._pixels.filled)
        views = min(settings.views, 1 + epochs // 2)
        rng = np.random.default_rng([settings.seed, 2, episode])
        chosen = rng.integers(views, size=len(numbers))
        return self.plain(numbers + chosen * len(self._pixels.filled))

    def plain(self, numbers: np.ndarray) -> Tensor:
        """Number `i + k * images` is view k of image i, and view 0 is the image as it is."""
        missing = np.unique(numbers[~self._states.filled[numbers]])
        # One at a time on a CPU: rounding would otherwise depend on where a run resumed.
        step = 1 if self._model.device.type == "cpu" else self._model.batch_size
        for rows in in_blocks(missing.tolist(), step):
            self._compute(rows)
        return self._to_device(self._states.get(numbers))

    def tokens(self, inputs: Tensor) -> Tokens:
        return self._model.backbone.after_trunk(inputs)

    @torch.no_grad()
    def _compute(self, rows: list[int]) -> None:
        settings, views = self._model.settings, []
        for row in rows:
            view, image = divmod(row, len(self._pixels.filled))
            pixels = self._to_device(self._pixels.get(np.array([image]))).float()
            seed = seed_from(settings.seed, 3, row)
            views.append(augment(pixels, settings, seed) if view else pixels)
        with autocast(self._model.device, settings.amp):
            states = self._model.backbone.trunk(torch.cat(views))
        for row, state in zip(rows, states.half().cpu().numpy(), strict=True):
            self._states.put(row, state)


class SparseFeed(CachedFeed):
    """Trains on a random half of each view's patches, in half the time. `plain` keeps them all."""

    def augmented(self, draw: Draw, episode: int) -> Tensor:
        states, (rows, columns) = super().augmented(draw, episode), self._model.shape.grid
        if (patches := rows * columns) < FEWEST_PATCHES:
            return states
        prefix = states.shape[1] - patches
        generator = torch.Generator().manual_seed(seed_from(self._model.settings.seed, 5, episode))
        places = torch.rand(states.shape[:2], generator=generator)
        places[:, :prefix] = -1
        kept = places.argsort(1)[:, : prefix + patches // 2].to(states.device)
        return states.take_along_dim(kept[..., None], dim=1)


def make_feed(
    model: Model, pixels: Rows, folder: Path | None, cached: type[CachedFeed] = CachedFeed
) -> LiveFeed:
    settings = model.settings
    if model.backbone.frozen and settings.views and not (settings.turns or settings.join):
        return cached(model, pixels, folder)
    return LiveFeed(model, pixels)
