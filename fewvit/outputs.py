"""Claiming the place that a command will write, so that it destroys nobody else's work."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from fewvit import ranks
from fewvit.errors import FewvitError
from fewvit.files import PARTIAL, PathLike, explaining_writes, make_folder, read_up_to

LOCK, TUNING, PHOTOS = ".fewvit-lock", ".fewvit-tuning", ".fewvit-photos"
Recogniser = Callable[[Path], bool]  # Says, by its structure, whether this command wrote it.


@dataclass(frozen=True)
class Output:
    path: Path
    force: bool
    is_ours: Recogniser

    def require_free(self) -> None:
        """Stop unless nothing is there, or `force` may replace it. Ask again before writing."""
        path = self.path
        if not os.path.lexists(path):
            return
        if not self.is_ours(path):
            raise FewvitError(
                f"{path} exists and is not what this command writes, so even --force leaves it "
                "alone. Choose another name."
            )
        if not self.force and not is_empty_folder(path):
            raise FewvitError(f"{path} exists. Add --force to replace it, or choose another name.")


def claim_file(out: PathLike, force: bool, is_ours: Recogniser) -> AbstractContextManager[Output]:
    def replaceable(path: Path) -> bool:
        return path.is_file() and (not path.stat().st_size or is_ours(path))

    if Path(out).is_dir():
        raise FewvitError(f"{out} is a folder. Give the name of a file to write.")
    return _claim(Output(Path(out), force, replaceable))


def claim_folder(out: PathLike, force: bool, is_ours: Recogniser) -> AbstractContextManager[Output]:
    return _claim(Output(Path(out), force, lambda path: is_empty_folder(path) or is_ours(path)))


@contextmanager
def _claim(output: Output) -> Iterator[Output]:
    with locked(output.path):
        output.require_free()
        yield output


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other fewvit commands from writing `path`. A kill releases the lock too."""
    import filelock

    if not ranks.current().leads:
        yield
        return
    file = _lock_file(path)
    lock = filelock.FileLock(file, blocking=False)
    with explaining_writes(path):
        make_folder(file.parent)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise FewvitError(
                f"Another fewvit command is writing {path}. Wait for it, or choose another name."
            ) from None
    try:
        yield
    finally:
        with suppress(OSError):
            file.unlink()
        lock.release()


def _lock_file(path: Path) -> Path:
    """Name a hidden file beside `path`, or inside it where only the folder itself is writable."""
    real = Path(os.path.realpath(path))
    for above in real.parents:
        if above.exists() and not above.is_dir():
            raise FewvitError(f"Cannot write {path}: {above} is not a folder.")
    folder = real if real.is_dir() and not os.access(real.parent, os.W_OK) else real.parent
    return work_beside(folder / real.name, LOCK)


def work_beside(path: Path, kind: str) -> Path:
    """Name a hidden place for unfinished work on `path`. The next command finds it again."""
    return path.with_name(f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}{kind}")


def contents(folder: Path) -> set[str]:
    """Name what a folder holds, apart from what a killed command left in it."""
    return {child.name for child in folder.iterdir() if child.suffix not in (PARTIAL, LOCK)}


def is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not contents(path)


def begins_with(path: Path, start: bytes, offset: int = 0) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(offset + len(start))[offset:] == start


def is_json_of_kind(path: Path, kind: str) -> bool:
    """Say whether a JSON file has this `kind`. If it was cut short, its first line still tells."""
    if begins_with(path, f'{{\n "kind": "{kind}",'.encode()):
        return True
    try:
        return json.loads(read_up_to(path, megabytes=16))["kind"] == kind
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return False
