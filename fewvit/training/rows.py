"""A table of arrays that need not fit in memory."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fewvit.errors import FewvitError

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
