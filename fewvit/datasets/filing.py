"""Putting images into one folder per label, whatever the labels, and reading those back."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, count
from pathlib import Path, PurePath
from urllib.parse import unquote

from fewvit.datasets.tree import CLUTTER
from fewvit.files import explaining_writes

LONGEST_NAME = 200  # Bytes. File systems allow 255, and a number may follow.
DEEPEST = 8
UNKNOWN_FOLDER, UNSURE_FOLDER = NO_CLASSES = ("_unknown", "_unsure")  # Reading skips these.
# What some system forbids, hides or trims, and a % that would pass for an escape.
UNSAFE = re.compile(r'[\x00-\x1f\x7f<>:"/\\|?*\ud800-\udfff]|^[. ]|[. ]\Z|%(?=[0-9A-F]{2})')
DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\.|\Z)", re.IGNORECASE)


class ClassFolders:
    """It writes only new files, and only inside its root. No label's folder is `reserved`."""

    def __init__(self, root: Path, reserved: Iterable[str] = ()) -> None:
        self._root, self._reserved = root, {name.casefold() for name in reserved}
        self._folders: dict[tuple[str, ...], Path] = {(): root}
        self._taken: set[tuple[int, int]] = set()
        with explaining_writes(root):
            root.mkdir(parents=True, exist_ok=True)

    def put(self, label: str, name: str, image: bytes) -> Path:
        """A label such as `fruit/apple` is a folder in a folder, as it is when they are read."""
        names = folder_of(label).split("/")
        if names[0].casefold() in self._reserved:
            names[0] = _disguised(names[0])
        return self._put(tuple(names), name, image)

    def put_unknown(self, name: str, image: bytes) -> Path:
        return self._put((UNKNOWN_FOLDER,), name, image)

    def put_unsure(self, label: str, name: str, image: bytes) -> Path:
        return self._put((UNSURE_FOLDER, *folder_of(label).split("/")), name, image)

    def _put(self, folders: tuple[str, ...], name: str, image: bytes) -> Path:
        """The same image under the same name is not written twice."""
        stem, suffix = (
            safe_name(PurePath(name).stem),
            UNSAFE.sub("", PurePath(name).suffix[1:])[:20],
        )
        with explaining_writes(self._root):
            folder = self._folder(folders)
            paths = (folder / f"{each}.{suffix}".rstrip(".") for each in _numbered(stem))
            return next(path for path in paths if _holds(path, image) or _create(path, image))

    def _folder(self, names: tuple[str, ...]) -> Path:
        if names not in self._folders:
            above, name = self._folder(names[:-1]), names[-1]
            paths = (above / each for each in chain([name], _numbered(_disguised(name))))
            self._folders[names] = next(filter(self._claim, paths))
        return self._folders[names]

    def _claim(self, folder: Path) -> bool:
        """A link could lead outside, and on some disks `Cat` is the folder that `cat` has."""
        with suppress(FileExistsError):
            folder.mkdir()
        if folder.is_symlink() or not folder.is_dir():
            return False
        status = folder.stat()
        is_free = not status.st_ino or (status.st_dev, status.st_ino) not in self._taken
        self._taken.add((status.st_dev, status.st_ino))
        return is_free


def folder_of(label: str) -> str:
    parts = label.split("/")
    return "/".join(map(safe_name, parts if all(parts) and len(parts) <= DEEPEST else [label]))


def label_of(folder: str) -> str:
    """The reverse of `folder_of`. A % that it would not have written stays as it is."""

    def unescaped(name: str) -> str:
        plain = unquote(name)
        return plain if name in (safe_name(plain), _disguised(safe_name(plain))) else name

    return "/".join(map(unescaped, folder.split("/"))) if "%" in folder else folder


def safe_name(name: str) -> str:
    """Escape as a URL does, so that different names stay different."""
    text = UNSAFE.sub(lambda match: _escaped(match[0]), name)
    if DEVICE.match(text) or CLUTTER.fullmatch(text) or text.casefold() in NO_CLASSES:
        text = _disguised(text)
    if len(encoded := text.encode()) <= LONGEST_NAME:
        return text
    start = encoded[: LONGEST_NAME - 9].decode(errors="ignore")
    return f"{start}~{hashlib.sha256(encoded).hexdigest()[:8]}"


def _disguised(name: str) -> str:
    """Return another spelling that reads back the same."""
    return name if name.startswith("%") else _escaped(name[:1]) + name[1:]


def _escaped(character: str) -> str:
    return "".join(f"%{byte:02X}" for byte in os.fsencode(character))


def _numbered(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name} ({number})" for number in count(2))


def _holds(path: Path, image: bytes) -> bool:
    is_alike = path.is_file() and not path.is_symlink() and path.stat().st_size == len(image)
    return is_alike and path.read_bytes() == image


def _create(path: Path, image: bytes) -> bool:
    try:
        file = path.open("xb")
    except FileExistsError:
        return False
    try:
        with file:
            file.write(image)
    except BaseException:
        path.unlink()
        raise
    return True
