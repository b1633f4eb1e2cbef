"""Data that comes as a zip, or file by file, unpacked into a private folder."""

import os
import shutil
import stat
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path, PurePath, PureWindowsPath
from typing import IO, Any

from fewvit.datasets.tree import CLUTTER, MAX_DEPTH
from fewvit.errors import FewvitError, cause_of
from fewvit.files import PathLike, open_ordinary
from fewvit.images.sources import path_of

MAX_FILES = 200_000
MAX_BYTES = 16 * 2**30
MOST_SWELLING = 100  # Times a zip's own size,
ANY_SWELLING = 256 * 2**20  # unless it unpacks to fewer bytes than this.
SPARE_BYTES = 2**28  # That must stay free on the disk.
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)


class Unpacked:
    """A temporary folder that serves as DATA. Its label files can reach nothing outside it."""

    def __init__(self) -> None:
        self.top = Path(tempfile.mkdtemp(prefix="fewvit-"))
        self.close = weakref.finalize(self, shutil.rmtree, self.top, ignore_errors=True)
        self._folder, self._files, self._bytes = self.top / "upload", 0, 0
        self._folder.mkdir()

    @property
    def root(self) -> Path:
        """One folder with nothing beside it is what was meant."""
        entries = [each for each in self._folder.iterdir() if not CLUTTER.fullmatch(each.name)]
        return entries[0] if len(entries) == 1 and entries[0].is_dir() else self._folder

    def __fspath__(self) -> str:
        return str(self.root)

    def write(self, name: str, content: bytes) -> None:
        """Add to the end of a file. Its `name` may have folders."""
        with self._appending(name, len(content)) as file:
            file.write(content)

    def unzip(self) -> None:
        """Replace each zip that was written at the top with a folder of what it holds."""
        for archive in sorted(self._folder.glob("*.[zZ][iI][pP]")):
            if archive.is_file():
                self.add_zip(archive, archive.name)
                archive.unlink()

    def add_zip(self, archive: Path, shown: PathLike) -> None:
        """Unpack it into a folder of its name, unless it holds just one folder."""
        try:
            with open_ordinary(archive) as stream, opened_zip(stream, MAX_BYTES) as opened:
                members = [member for member in opened.infolist() if not member.is_dir()]
                names = [_inside(member.filename) for member in members]
                if len(set(names)) < len(names):
                    raise ValueError("it holds two files of one name.")
                self._require_room(len(members), sum(member.file_size for member in members))
                tops = {name.parts[0] if name.parts[1:] else "" for name in names} - {"__MACOSX"}
                into = "" if len(tops) == 1 and all(tops) else f"{archive.stem}/"
                for member in members:
                    with self._appending(into + member.filename, member.file_size) as file:
                        shutil.copyfileobj(opened.open(member), file)
        except (OSError, ValueError, FewvitError, *DAMAGE) as error:
            raise FewvitError(f"Cannot unpack {shown}: {cause_of(error)}") from None

    @contextmanager
    def _appending(self, name: str, size: int) -> Iterator[IO[bytes]]:
        try:
            path = self._folder / _inside(name)
            self._require_room(is_new := not path.exists(), size)
            self._files, self._bytes = self._files + is_new, self._bytes + size
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                yield file
        except (OSError, ValueError) as error:
            raise FewvitError(f"Cannot take {name[:200]!r}: {cause_of(error)}") from None

    def _require_room(self, files: int, size: int) -> None:
        if self._files + files > MAX_FILES or self._bytes + size > MAX_BYTES:
            raise ValueError(
                f"it is over the limit of {MAX_FILES:,} files or {MAX_BYTES >> 30} GB. Split it."
            )
        if size + SPARE_BYTES > shutil.disk_usage(self.top).free:
            raise ValueError("the disk for temporary files has no room for it.")


def is_zip(data: object) -> bool:
    path = path_of(data)
    return path is not None and path.lower().endswith(".zip") and os.path.isfile(path)  # noqa: PTH113


def unzipped(data: Any) -> Any:
    """Return a zip's folder, which lasts until a few others are asked for. Other data passes."""
    if not is_zip(data):
        return data
    status = Path(data).stat()
    return _unzipped(Path(data).absolute(), status.st_mtime_ns, status.st_size)


@lru_cache(4)
def _unzipped(archive: Path, *version: int) -> Unpacked:
    (unpacked := Unpacked()).add_zip(archive, archive)
    return unpacked


def opened_zip(stream: IO[bytes], most_bytes: int) -> zipfile.ZipFile:
    """Raise ValueError for one that would swell, before anything is unpacked."""
    try:
        opened = zipfile.ZipFile(stream, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        raise ValueError("its names are not UTF-8. Unpack it, and give the folder.") from None
    except DAMAGE as error:
        raise ValueError(f"it is damaged, or is not what its name says ({error}).") from None
    members, packed = opened.infolist(), stream.seek(0, 2)
    size = sum(member.file_size for member in members)
    if size > (limit := min(most_bytes, max(ANY_SWELLING, MOST_SWELLING * packed))):
        raise ValueError(
            f"it would swell to {size >> 20:,} MB, over its limit of {limit >> 20:,} MB."
        )
    for member in members:
        if stat.S_ISLNK(member.external_attr >> 16):
            raise ValueError(f"{member.filename[:200]!r} is a link, which may point outside it.")
        if member.flag_bits & 1 or member.compress_type > zipfile.ZIP_DEFLATED:
            raise ValueError("it has a password, or a compression other than Deflate. Unpack it.")
    return opened


def _inside(name: str) -> PurePath:
    path = PureWindowsPath(name)  # It splits at either kind of slash.
    if path.anchor or ".." in path.parts or not 0 < len(path.parts) <= MAX_DEPTH:
        raise ValueError(f"{name[:200]!r} points outside its folder, or lies too deep.")
    return PurePath(*path.parts)
