"""Listing what a folder holds, and which of its names only say how data is stored or split."""

import heapq
import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fewvit.errors import FewvitError, cause_of, listing, plural
from fewvit.images.decoding import SUFFIXES, is_image

MAX_DEPTH = 64
# What systems and programs leave among photos.
CLUTTER = re.compile(
    r"__MACOSX|__pycache__|@eaDir|\$RECYCLE\.BIN|lost\+found|System Volume Information"
    r"|\.(_.*|@__thumb|AppleDouble|DS_Store|cache|dvc|git|hg|ipynb_checkpoints|picasaoriginals"
    r"|snapshots?|svn|thumbnails|Trash.*|trashed-.*|venv|.*\.fewvit-\w+)"
)
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".xml", ".md")
UNREAD_IMAGES = {".cr2", ".cr3", ".nef", ".arw", ".dng", ".raf", ".orf", ".rw2", ".dcm", ".jxl"}
UNREAD_IMAGES |= {".psd", ".svg", ".tga", ".exr"}
MODEL_FILES = re.compile(r".*\.(safetensors|onnx)|metrics\.jsonl")
MODEL_PICTURE = "curves.png"
SPLITS = {"train": "train", "training": "train", "trainval": "train"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val")
SPLITS |= dict.fromkeys(("test", "testing"), "test")
CONTAINERS = {"images", "image", "imgs", "img", "jpegimages", "photos", "pictures", "pics", "jpg"}
CONTAINERS |= {"png", "data", "dataset", "set", "files", "media", "upload", "export"}
LABEL_FOLDERS = {"annotations", "labels", "meta", "metadata"}


class Omission(NamedTuple):
    noun: str
    why: str  # It follows the noun.
    remedy: str


HIDDEN = Omission("hidden image", "whose path has a name that begins with a dot", "Rename it")
DANGLING = Omission("link", "whose target is missing", "Mend the link, or mount its disk")
REPEATED = Omission("link", "to a folder that is read already", "Remove the link")
TOO_DEEP = Omission("folder", f"nested over the limit of {MAX_DEPTH} levels", "Move it up")
CLOSED = Omission("folder", "that cannot be read", "Check its permissions")
MISNAMED = Omission(
    "image", "with an extension that fewvit does not read", "Save it as JPEG or PNG, named so"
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
    remarks: list[str]  # What was left out.

    @property
    def images(self) -> list[Path]:
        return [image for folder in self.folders for image in folder.images]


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
    remarks = [
        f"Leaving out {plural(len(paths), kind.noun)} {kind.why}: "
        f"{listing(sorted(map(str, paths)), 5)}. {kind.remedy}."
        for kind, paths in walker.omitted.items()
        if paths
    ]
    return Tree(root, sorted(walker.folders, key=lambda folder: folder.path.parts), remarks)


class _Walker:
    def __init__(self, deepest: int) -> None:
        self.waiting: list[Place] = []
        self.folders: list[Folder] = []
        self.omitted: dict[Omission, list[Path]] = defaultdict(list)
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

    def _omit(self, kind: Omission, place: Place) -> None:
        if not place.is_hidden:
            self.omitted[kind].append(place.path)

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
                (self.omitted[HIDDEN] if is_hidden else folder.images).append(path)
            elif is_link and not is_hidden and not os.path.exists(path):  # noqa: PTH110
                self.omitted[DANGLING].append(path)
            elif not is_hidden:
                folder.others.append(path)
        if not place.is_hidden:
            self.folders.append(folder)
            self.omitted[MISNAMED] += _misnamed(folder)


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


def words_of(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_of(name: str) -> str | None:
    """Return "train" for train.csv, train_images or instances_train2017.json."""
    return next((SPLITS[word] for word in words_of(name) if word in SPLITS), None)


def is_container(name: str) -> bool:
    """Whether a folder is named like images, train2017 or test_data."""
    words = words_of(name)
    return bool(words) and all(word in CONTAINERS or word in SPLITS for word in words)
