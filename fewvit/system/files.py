"""Writing files so that a crash or a full disk leaves the old state whole."""

import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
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
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
        finally:
            if scratch.exists():
                scratch.unlink()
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


def claim(out: PathLike, force: bool, ours: Callable[[Path], bool]) -> Path:
    """Check that `out` is free, or that it is fewvit's own and may be replaced."""
    path = Path(out)
    if path.is_dir() and all(child.suffix == PARTIAL for child in path.iterdir()):
        return path
    if path.exists() and not ours(path):
        raise FewvitError(
            f"{path} exists and is not what this command writes, so even --force leaves it alone. "
            "Choose another name."
        )
    if path.exists() and not force:
        raise FewvitError(f"{path} exists. Add --force to replace it, or choose another name.")
    above = next(parent for parent in path.absolute().parents if parent.exists())
    if not above.is_dir():
        raise FewvitError(f"Cannot write {path}: {above} is not a folder.")
    return path


def claim_file(out: PathLike, force: bool, mark: bytes) -> Path:
    """Claim a file. fewvit knows its own by a `mark` near the start."""
    if Path(out).is_dir():
        raise FewvitError(f"{out} is a folder. Give the name of a file to write.")
    return claim(out, force, lambda path: not path.stat().st_size or starts_with(path, mark))


def starts_with(path: Path, mark: bytes) -> bool:
    """Say whether `mark` stands in the first few hundred bytes of a file."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return mark in file.read(512)
