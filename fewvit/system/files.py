"""Writing files so that a crash or a full disk leaves the old state whole."""

import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fewvit.errors import FewvitError

PathLike = str | os.PathLike[str]
PARTIAL = ".fewvit-partial"
PARTIAL_NAME = re.compile(r"\.[0-9a-f]{32}\.fewvit-partial")


def partial_beside(path: Path) -> Path:
    """Return an unused name in the folder of `path`, for a file that is not yet whole."""
    return path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Yield an unused name in the folder of `path`, and remove it afterwards."""
    scratch = partial_beside(path)
    with explaining_writes(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
        finally:
            if scratch.exists():
                scratch.unlink()


@contextmanager
def explaining_writes(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FewvitError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or choose "
            "another place."
        ) from None


def write_whole(path: Path, data: bytes) -> None:
    """Replace `path` in one step, once the data is on the disk."""
    write_together(path.parent, {path.name: data})


def write_together(folder: Path, files: Mapping[str, bytes]) -> None:
    """Replace no file until all the new ones are on the disk."""
    with ExitStack() as stack:
        scratches = {}
        for name, data in files.items():
            scratches[name] = stack.enter_context(scratch_beside(folder / name))
            with scratches[name].open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        for name, scratch in scratches.items():
            scratch.replace(folder / name)
