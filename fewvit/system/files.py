"""Reading files without hanging, and writing them so that a crash leaves the old state whole."""

import errno
import os
import re
import stat
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedReader
from pathlib import Path

from fewvit.errors import FewvitError, cause_of

PathLike = str | os.PathLike[str]
PARTIAL = ".fewvit-partial"
PARTIAL_NAME = re.compile(r"\.[0-9a-f]{32}\.fewvit-partial")
REMEDIES = {
    errno.ENOSPC: "Free some space, or choose another place",
    errno.EDQUOT: "Free some of your quota, or choose another place",
    errno.EFBIG: "Choose a place that takes larger files",
    errno.EACCES: "Check its permissions and its folder's, and that no program has it open",
    errno.EPERM: "Check its permissions and its folder's",
    errno.ENAMETOOLONG: "Choose a shorter name",
}


def open_ordinary(path: PathLike) -> BufferedReader:
    """Refuse a pipe or a device, on which reading could wait or go on for ever."""
    if not stat.S_ISREG(Path(path).stat().st_mode):
        raise OSError(errno.EINVAL, "not an ordinary file")
    return Path(path).open("rb")


def read_up_to(path: PathLike, megabytes: int) -> bytes:
    with open_ordinary(path) as file:
        if os.fstat(file.fileno()).st_size > megabytes * 2**20:
            raise OSError(errno.EFBIG, f"it is over the limit of {megabytes} MB")
        return file.read()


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
        remedy = REMEDIES.get(error.errno or 0, "Choose another place")
        raise FewvitError(f"Cannot write {path}: {cause_of(error)}. {remedy}.") from None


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
    sync_folder(folder)


def sync_folder(folder: Path) -> None:
    """Put a folder's new names on the disk, or a power cut could undo a rename."""
    with suppress(OSError):  # Windows and some network disks cannot.
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
