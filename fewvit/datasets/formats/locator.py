"""Finding the image that a label file names."""

import filecmp
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, dropwhile, groupby
from pathlib import Path
from urllib.parse import unquote

from fewvit.datasets.examples import UNSEEN
from fewvit.datasets.folder_names import LABEL_FOLDERS, is_container, split_of
from fewvit.datasets.paths import absolute
from fewvit.datasets.tree import walk
from fewvit.errors import FewvitError

SEARCH_DEPTH = 5
FOREIGN = re.compile(r"/|[A-Za-z]:/|\w+://")  # The start of another machine's path, or of a URL.
LABEL_STUDIO = re.compile(r"/data/local-files/\?d=|/data/upload/\d+/")
UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}-")  # Label Studio puts it before a file's name.


@dataclass
class Catalogue:
    """Images to look up by name. All the label files of a folder share one."""

    images: Sequence[Path]

    @cached_property
    def by_name(self) -> dict[str, list[Path]]:
        """The images by name, and by name without extension."""
        by_name = defaultdict(list)
        for image in self.images:
            for name in {folded(image.name), folded(image.stem)}:
                by_name[name].append(image)
        return by_name

    def below(self, folder: Path) -> "Catalogue":
        return self._by_folder.get(folder, Catalogue([]))

    @cached_property
    def _by_folder(self) -> dict[Path, "Catalogue"]:
        by_folder: dict[Path, list[Path]] = defaultdict(list)
        for parent, images in groupby(self.images, lambda image: image.parent):
            siblings = list(images)
            for folder in (parent, *parent.parents):
                by_folder[folder] += siblings
        return {folder: Catalogue(images) for folder, images in by_folder.items()}


class Locator:
    """It searches the images below the label file, and then the rest of a given `catalogue`."""

    def __init__(
        self, label_file: Path, catalogue: Catalogue | None = None, fence: Path | None = None
    ) -> None:
        self._file, self._given, self._fence = label_file, catalogue, fence
        self._places = label_file.parent / "images", label_file.parent

    @cached_property
    def _root(self) -> Path:
        folder = self._file.parent
        return parent_of(folder) if absolute(folder).name.lower() in LABEL_FOLDERS else folder

    def find_all(self, names: Collection[str]) -> dict[str, list[Path]]:
        """Return the different files that each name could mean, the likeliest first.

        If most lie where their paths say, the rest are missing: a namesake would be another photo.
        """
        found = {name: self._as_written(name) for name in names}
        if 2 * sum(map(bool, found.values())) <= len(found):
            found = {name: paths or self._search(name) for name, paths in found.items()}
        return {name: _different(paths) for name, paths in found.items()}

    def knows(self, name: str) -> bool:
        return bool(self._as_written(name) or self._search(name))

    def is_as_written(self, name: str) -> bool:
        return bool(self._as_written(name))

    def _as_written(self, name: str) -> list[Path]:
        slashed = name.replace("\\", "/")
        forms = (unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))
        spellings = dict.fromkeys([slashed, *forms, slashed.translate(UNSEEN)])
        paths = (place / each for each in spellings for place in self._places)
        paths = (path for path in paths if is_within(path, self._fence))
        # Unlike Path's, these never raise. A pipe is found, so that it is refused by name later.
        return [path for path in paths if os.path.exists(path) and not os.path.isdir(path)]  # noqa: PTH110, PTH112

    def _search(self, name: str) -> list[Path]:
        near = self._catalogue.below(self._root)
        return self._search_in(near, name) or self._search_in(self._catalogue, name)

    def _search_in(self, catalogue: Catalogue, name: str) -> list[Path]:
        text = name.replace("\\", "/")
        if is_foreign := bool(FOREIGN.match(text)):
            text = unquote(LABEL_STUDIO.sub("/", text).partition("?")[0])
        *folders, last = [part for part in folded(text).split("/") if part != "."] or [""]
        files = self._named(catalogue, last)
        if not files and is_foreign and UPLOAD_PREFIX.match(last):
            own = last.partition("-")[2]  # It also turns spaces into underscores.
            files = self._named(catalogue, own) or self._named(catalogue, own.replace("_", " "))
        exact = [file for file in files if text.endswith((file.name, file.stem))]
        if folders in ([], [""]):
            return exact or files
        return [file for file in exact or files if self._lies_in(file, folders, is_foreign)]

    def _lies_in(self, file: Path, folders: list[str], is_foreign: bool) -> bool:
        """A path may begin higher up, and one from another machine anywhere."""
        own = folded(absolute(file).parent.as_posix()).split("/")
        if own[-len(folders) :] == folders:
            return True
        below = list(dropwhile(is_container, own[len(absolute(self._root).parts) :]))
        splits = {split_of(part) for part in (*folders, *self._folders_of(file))} - {None}
        return is_foreign and folders[len(folders) - len(below) :] == below and len(splits) < 2

    def _named(self, catalogue: Catalogue, name: str) -> list[Path]:
        return list(filter(self._is_of_own_split, catalogue.by_name.get(name, [])))

    @cached_property
    def _catalogue(self) -> Catalogue:
        with suppress(FewvitError):  # Each row then says that its image is missing.
            return self._given or Catalogue(walk(self._root, SEARCH_DEPTH).images)
        return Catalogue([])

    def _is_of_own_split(self, image: Path) -> bool:
        """train.csv means 1.jpg in train_images/, and not the one in test_images/."""
        if self._own_split is None:
            return True
        splits = self._splits_of(image)
        return not splits or self._own_split in splits

    @cached_property
    def _own_split(self) -> str | None:
        """The split that the label file is named after, if a folder is too."""
        own = split_of(self._file.stem)
        beside = (split_of(folder.name) for folder in self._root.glob("*/"))
        below = (split for image in self._catalogue.images for split in self._splits_of(image))
        return own if own is not None and own in chain(beside, below) else None

    def _splits_of(self, image: Path) -> set[str]:
        return set(filter(None, map(split_of, self._folders_of(image))))

    def _folders_of(self, image: Path) -> list[str]:
        parts = absolute(image).parent.parts[len(absolute(self._root).parts) :]
        return list(filter(is_container, parts))


def is_within(path: Path, fence: Path | None) -> bool:
    return fence is None or absolute(path).is_relative_to(fence)


def parent_of(folder: Path) -> Path:
    """Unlike `parent`, it goes above . and .. too."""
    return absolute(folder).parent if folder.name in ("", "..") else folder.parent


def folded(text: str) -> str:
    return unicodedata.normalize("NFC", text.translate(UNSEEN)).casefold()


def _different(paths: list[Path]) -> list[Path]:
    """Return the first path, and the others that hold another image."""
    return paths[:1] + [path for path in dict.fromkeys(paths[1:]) if not _is_same(paths[0], path)]


def _is_same(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second) or filecmp.cmp(first, second, shallow=False)
    except OSError:
        return False
