"""The photos of a run, each decoded once."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fewvit.datasets.examples import Example
from fewvit.datasets.vetting import name_of
from fewvit.encoders.cache import digest
from fewvit.errors import FewvitError
from fewvit.images.decoding import UnreadableError, content_hash
from fewvit.images.resizing import Preprocess
from fewvit.progress import counted
from fewvit.threads import in_threads

IN_MEMORY_BYTES = 2**28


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
            near = next(filter(Path.is_dir, [folder, *folder.parents] if folder else []), None)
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
                    f"Cannot write the cached images to disk: {error.strerror}. Choose an --out "
                    "with more room, or lower -o views."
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


@dataclass(frozen=True)
class Photos:
    """Everything here goes by the example's number."""

    examples: Sequence[Example]
    pixels: Rows
    hashes: dict[int, str]
    first_held: int  # Those from here on came as `--val`.

    @property
    def own(self) -> list[int]:
        return [number for number in self.hashes if number < self.first_held]

    @property
    def held(self) -> list[int]:
        return [number for number in self.hashes if number >= self.first_held]

    @property
    def identity(self) -> str:
        return digest(
            [
                (content, self.examples[i].label, self.examples[i].group, i < self.first_held)
                for i, content in self.hashes.items()
            ]
        )


def decode(
    own: Sequence[Example], held: Sequence[Example], preprocess: Preprocess, folder: Path | None
) -> Photos:
    def read(example: Example) -> tuple[str, np.ndarray] | UnreadableError:
        try:
            return content_hash(example.image), preprocess.pixels(preprocess.open(example.image))
        except UnreadableError as error:
            return error

    examples = [*own, *held]
    table = Rows(len(examples), (*preprocess.size, 3), np.uint8, folder)
    hashes = {}
    for number, result in enumerate(in_threads(read, counted("Reading", examples))):
        if isinstance(result, UnreadableError):
            raise FewvitError(f"Cannot read {name_of(examples[number].image, number)}: {result}")
        hashes[number], pixels = result
        table.put(number, pixels)
    return Photos(examples, table, hashes, len(own))
