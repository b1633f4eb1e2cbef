"""Listing what a folder holds."""

import heapq
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fewvit.datasets.problems import Cause, Problem, problems_of
from fewvit.errors import FewvitError, cause_of
from fewvit.images.decoding import SUFFIXES, is_image

MAX_DEPTH = 64
# The recycle bins, snapshots, thumbnails and locks that desktops, NAS boxes and programs leave.
CLUTTER = re.compile(
    r"__MACOSX|__pycache__|lost\+found|System Volume Information|Network Trash Folder|~\$.*"
    r"|Temporary Items|RECYCLE[RD]|(?i:\$recycle\.bin|[#@.]recycle(\.bin)?|[#@]snapshots?)"
    r"|@(__thumb|eaDir|Recently-Snapshot|sharebin|tmp|Transcode)|.*\.lrdata"
    r"|\.(_.*|@__.*|AppleD.*|cache|DocumentRevisions.*|dropbox.*|DS_Store|dtrash|dvc|fseventsd|git"
    r"|hg|ipynb_checkpoints|picasaoriginals|snapshots?|Spotlight.*|stversions|svn|sync|TemporaryItems"
    r"|(sh_)?thumb.*|Trash.*|trashed-.*|venv|wdmc|webaxs|zfs|~lock.*|.*\.fewvit-\w+)"
)
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".xml", ".md")
UNREAD_IMAGES = {".cr2", ".cr3", ".nef", ".arw", ".dng", ".raf", ".orf", ".rw2", ".dcm", ".jxl"}
UNREAD_IMAGES |= {".psd", ".svg", ".tga", ".exr"}
MODEL_FILES = re.compile(r".*\.(safetensors|onnx)|metrics\.jsonl")
MODEL_PICTURE = "curves.png"

HIDDEN = Cause("hidden image", "whose path has a name that begins with a dot", "Rename each")
DANGLING = Cause("link", "whose target is missing", "Mend each, or mount its disk")
REPEATED = Cause("link", "to a folder that is read already", "Remove each")
TOO_DEEP = Cause("folder", f"nested over the limit of {MAX_DEPTH} levels", "Move each up")
CLOSED = Cause("folder", "that cannot be read", "Check the permissions")
MISNAMED = Cause(
    "image", "with an extension that fewvit does not read", "Save each as JPEG or PNG, named so"
)


@dataclass
class Folder:
    path: Path
    images: list[Path] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)  # Files.
    may_be_class: bool = True  # Even if it is empty: it holds no folders and no model.


@dataclass
class Tree:
    root: Path
    folders: list[Folder]  # In order of path, from the root.
    problems: list[Problem]

    @property
    def images(self) -> list[Path]:
        return [image for folder in self.folders for image in folder.images]

    @property
    def others(self) -> list[Path]:
        return [file for folder in self.folders for file in folder.others]


class Place(NamedTuple):
    """A folder to list. The order gives one that has several names its plainest."""

    is_hidden: bool
    links: int  # How many were followed to get here.
    depth: int
    path: Path
    above: tuple[Path, ...]  # The real paths of the folders that lead to it.


def walk(root: Path, deepest: int = MAX_DEPTH) -> Tree:
    walker = _Walker(deepest)
    walker.visit(Place(False, 0, 0, root, ()))
    while walker.waiting:
        walker.visit(heapq.heappop(walker.waiting))
    folders = sorted(walker.folders, key=lambda folder: folder.path.parts)
    return Tree(root, folders, sorted(walker.problems))


class _Walker:
    def __init__(self, deepest: int) -> None:
        self.waiting: list[Place] = []
        self.folders: list[Folder] = []
        self.problems: list[Problem] = []
        self._deepest, self._seen = deepest, set[Path]()

    def visit(self, place: Place) -> None:
        real = Path(os.path.realpath(place.path))
        if any(above.is_relative_to(real) for above in place.above):
            return  # A link upwards would loop, or pull in the other classes.
        if real in self._seen or place.depth > self._deepest:
            return self._omit(REPEATED if real in self._seen else TOO_DEEP, place)
        self._seen.add(real)
        try:
            with os.scandir(place.path) as found:
                entries = sorted(found, key=lambda entry: entry.name)
        except OSError as error:
            if not place.depth:
                raise FewvitError(
                    f"Cannot read the folder {place.path}: {cause_of(error)}."
                ) from None
            return self._omit(CLOSED, place)
        entries = [entry for entry in entries if not CLUTTER.fullmatch(entry.name)]
        self._sort_out(place._replace(above=(*place.above, real)), entries)

    def _omit(self, cause: Cause, place: Place) -> None:
        if not place.is_hidden:
            self.problems.append(Problem(cause, str(place.path)))

    def _sort_out(self, place: Place, entries: list[os.DirEntry[str]]) -> None:
        is_model = any(MODEL_FILES.fullmatch(entry.name) for entry in entries)
        folder = Folder(place.path, may_be_class=not is_model)
        for entry in entries:
            path, is_hidden = place.path / entry.name, place.is_hidden or entry.name[0] == "."
            is_link = entry.is_symlink()
            if os.path.isdir(path) if is_link else entry.is_dir():  # noqa: PTH112 (it never raises)
                folder.may_be_class &= is_hidden
                inner = Place(is_hidden, place.links + is_link, place.depth + 1, path, place.above)
                heapq.heappush(self.waiting, inner)
            elif is_model and entry.name == MODEL_PICTURE:
                continue
            elif path.suffix.lower() in SUFFIXES or (not path.suffix and is_image(path)):
                if is_hidden:
                    self.problems.append(Problem(HIDDEN, str(path)))
                else:
                    folder.images.append(path)
            elif is_link and not is_hidden and not os.path.exists(path):  # noqa: PTH110
                self.problems.append(Problem(DANGLING, str(path)))
            elif not is_hidden:
                folder.others.append(path)
        if not place.is_hidden:
            self.folders.append(folder)
            self.problems += problems_of(MISNAMED, _misnamed(folder))


def _misnamed(folder: Folder) -> list[Path]:
    """A camera's raw file beside its JPEG is no loss."""
    stems = {image.stem for image in folder.images} if folder.others else set()
    return [
        file
        for file in folder.others
        if file.stem not in stems
        and (suffix := file.suffix.lower()) not in TEXT_SUFFIXES
        and (suffix in UNREAD_IMAGES or is_image(file))
    ]
