"""Example numbers -> what the trainable part of the model takes."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fewvit.backbone.tokens import Tokens
from fewvit.data.example import Example
from fewvit.data.images import UnreadableError, content_hash
from fewvit.data.pixels import Preprocess
from fewvit.errors import FewvitError
from fewvit.models.model import Model, batch_size, blank_pixels, device_of
from fewvit.system.devices import autocast
from fewvit.system.progress import counted
from fewvit.system.threads import in_threads
from fewvit.training.augment import augment, join, turn
from fewvit_episodes import Draw

IN_MEMORY_BYTES = 2 * 2**30


def seed_from(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


class Rows:
    """A table of equal arrays: in memory, or in a nameless file in `folder` when too large."""

    def __init__(self, count: int, shape: Sequence[int], dtype: type, folder: Path | None) -> None:
        self._shape, self._dtype = tuple(shape), dtype
        self._size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        self.filled = np.zeros(count, dtype=bool)
        self._file = None
        if count * self._size <= IN_MEMORY_BYTES:
            self._table: np.ndarray = np.empty((count, *shape), dtype)
        else:
            # The output's own disk: the system's temporary folder is often in memory.
            near = (
                next((p for p in [folder, *folder.parents] if p.is_dir()), None) if folder else None
            )
            self._file = tempfile.TemporaryFile(dir=near)  # noqa: SIM115

    def put(self, row: int, value: np.ndarray) -> None:
        if self._file is None:
            self._table[row] = value
        else:
            try:
                self._file.seek(row * self._size)
                self._file.write(value.tobytes())
                self._file.flush()
            except OSError as error:
                raise FewvitError(
                    f"Cannot spill cached images to disk: {error.strerror}. "
                    "Free some space, or lower -o views."
                ) from None
        self.filled[row] = True

    def get(self, rows: np.ndarray) -> Tensor:
        if self._file is None:
            return torch.from_numpy(self._table[rows])
        values: np.ndarray = np.empty((len(rows), *self._shape), self._dtype)
        for value, row in zip(values, rows.tolist(), strict=True):
            self._file.seek(row * self._size)
            self._file.readinto(value.data)
        return torch.from_numpy(values)


def decode_all(
    examples: Sequence[Example], preprocess: Preprocess, folder: Path | None
) -> tuple[Rows, dict[int, str], dict[int, str]]:
    """Decode each image once. Return the pixels, and by number the hashes and the errors."""

    def decode(example: Example) -> tuple[str, np.ndarray | None]:
        try:
            return content_hash(example.image), preprocess.pixels(preprocess.open(example.image))
        except UnreadableError as error:
            return str(error), None

    table = Rows(len(examples), (*preprocess.size, 3), np.uint8, folder)
    hashes, errors = {}, {}
    decoded = in_threads(decode, counted("Reading", examples))
    for number, (text, pixels) in enumerate(decoded):
        if pixels is None:
            errors[number] = text
        else:
            hashes[number] = text
            table.put(number, pixels)
    return table, hashes, errors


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
        pixels = turn(self.plain(rows), turns.tolist()) if settings.turns else self.plain(rows)
        if settings.join:
            labels = np.append(draw.support_labels, draw.query_labels)
            pixels = join(pixels, labels, settings.join, seed_from(settings.seed, 4, episode))
        return augment(pixels, settings, seed_from(settings.seed, 1, episode))

    def tokens(self, inputs: Tensor) -> Tokens:
        return self._model.backbone(inputs)

    def _to_device(self, values: Tensor) -> Tensor:
        device = device_of(self._model)
        # From pinned memory the copy overlaps the previous step, which the GPU is still running.
        pinned = device.type == "cuda"
        return (values.pin_memory() if pinned else values).to(device, non_blocking=pinned)


class CachedFeed(LiveFeed):
    """The frozen trunk's output for a few seeded views of each image, computed on first use."""

    def __init__(self, model: Model, pixels: Rows, folder: Path | None) -> None:
        super().__init__(model, pixels)
        with torch.no_grad():
            shape = model.backbone.trunk(blank_pixels(model)).shape[1:]
        self._states = Rows(len(pixels.filled) * model.settings.views, shape, np.float16, folder)

    def augmented(self, draw: Draw, episode: int) -> Tensor:
        settings, numbers = self._model.settings, np.append(draw.support, draw.query)
        # A new view every few epochs, so that a short run is not all trunk.
        epochs = episode * len(numbers) // len(self._pixels.filled)
        views = min(settings.views, 1 + epochs // 2)
        rng = np.random.default_rng([settings.seed, 2, episode])
        return self.plain(
            numbers + rng.integers(views, size=len(numbers)) * len(self._pixels.filled)
        )

    def plain(self, numbers: np.ndarray) -> Tensor:
        """Number `i + k * images` is view k of image i, and view 0 is the image as it is."""
        missing = np.unique(numbers[~self._states.filled[numbers]])
        # One at a time on a CPU: rounding would otherwise depend on where a run resumed.
        step = 1 if device_of(self._model).type == "cpu" else batch_size(self._model)
        for start in range(0, len(missing), step):
            self._compute(missing[start : start + step].tolist())
        return self._to_device(self._states.get(numbers))

    def tokens(self, inputs: Tensor) -> Tokens:
        return self._model.backbone.after_trunk(inputs)

    @torch.no_grad()
    def _compute(self, rows: list[int]) -> None:
        settings, views = self._model.settings, []
        for row in rows:
            view, image = divmod(row, len(self._pixels.filled))
            pixels = self._to_device(self._pixels.get(np.array([image]))).float()
            views.append(
                augment(pixels, settings, seed_from(settings.seed, 3, row)) if view else pixels
            )
        with autocast(device_of(self._model), settings.amp):
            states = self._model.backbone.trunk(torch.cat(views))
        for row, state in zip(rows, states.half().cpu().numpy(), strict=True):
            self._states.put(row, state)
