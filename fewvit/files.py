"""Reading files without hanging, and writing them so that a crash leaves the old state whole."""

import errno
import os
import re
import stat
import sys
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedReader
from pathlib import Path

from fewvit.errors import FewvitError, StateError, cause_of

PathLike = str | os.PathLike[str]
PARTIAL = ".fewvit-partial"
PARTIAL_NAME = re.compile(r"\.[0-9a-f]{32}\.fewvit-partial")
WINDOWS_PAUSES = (0.05, 0.1, 0.25, 0.5, 1, 2)  # Seconds.
FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
REMEDIES = {
    errno.ENOSPC: "Free some space, or choose another place",
    errno.EDQUOT: "Free some of your quota, or choose another place",
    errno.EFBIG: "The place is full, or takes no file this large. Choose another",
    errno.EACCES: "Check its permissions and its folder's, and that no program has it open",
    errno.EPERM: "Check its permissions and its folder's",
    errno.EROFS: "Choose a place that can be written to",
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
        make_folder(path.parent)
        try:
            yield scratch
        finally:
            if scratch.exists():
                scratch.unlink()


def make_folder(folder: Path) -> None:
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for each in missing:
        _sync_folder(each.parent)


@contextmanager
def explaining_writes(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = REMEDIES.get(error.errno or 0, "Choose another place")
        kind = StateError if error.errno in FULL else FewvitError
        raise kind(f"Cannot write {path}: {cause_of(error)}. {remedy}.") from None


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
                _sync(file.fileno())
        for name, scratch in scratches.items():
            put_in_place(scratch, folder / name)


def put_in_place(scratch: Path, path: Path) -> None:
    """Rename a file over another, so that not even a power cut undoes it."""
    for pause in WINDOWS_PAUSES if sys.platform == "win32" else ():
        with suppress(PermissionError):  # A virus scanner or a viewer has one of them open.
            scratch.replace(path)
            return
        time.sleep(pause)
    scratch.replace(path)
    _sync_folder(path.parent)


def _sync(handle: int) -> None:
    os.fsync(handle)
    if sys.platform == "darwin":  # There, fsync stops at the drive's own cache.
        import fcntl

        with suppress(OSError):  # Not every file system offers more.
            fcntl.fcntl(handle, fcntl.F_FULLFSYNC)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network disks cannot.
        handle = os.open(folder, os.O_RDONLY)
        try:
            _sync(handle)
        finally:
            os.close(handle)
