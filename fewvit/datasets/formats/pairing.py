"""Which image a label file is about, in a format that has one file for each."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from fewvit.datasets.folder_names import MASK_FOLDERS, Split, is_storage, split_of, split_of_folders
from fewvit.datasets.formats.locator import folded
from fewvit.datasets.paths import absolute
from fewvit.datasets.tree import Tree

Pairs = dict[Path, list[Path]]  # The images that each file of one folder could mean.


class Pairing:
    """A file has its image's name, and lies beside it or at the same place under labels/.

    If that holds for no file of a folder, the images may be anywhere in the same split.
    """

    def __init__(self, tree: Tree) -> None:
        self._root, self._place_of = tree.root, cache(_place_of)
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        self._by_place: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for folder in tree.folders:
            if not any(map(MASK_FOLDERS.fullmatch, self._names_below(folder.path))):
                for image in folder.images:
                    for name in {folded(image.stem), folded(image.name)}:
                        self._by_name[name].append(image)
                        self._by_place[*self._place_of(folder.path), name].append(image)

    def is_of_one_image(self, file: Path) -> bool:
        """As a.txt is, and a.jpg.metadata.json."""
        shorter = Path(file.stem).stem
        return folded(file.stem) in self._by_name or (
            "." in shorter and folded(shorter) in self._by_name
        )

    def by_folder(self, files: Iterable[Path]) -> dict[Path, Pairs]:
        """Leave out the folders in which no file has an image."""
        folders = defaultdict(list)
        for file in files:
            folders[file.parent].append(file)
        paired = {folder: self._pairs(folder, own) for folder, own in folders.items()}
        return {folder: pairs for folder, pairs in paired.items() if any(pairs.values())}

    def split_of(self, file: Path) -> Split | None:
        return split_of_folders(self._names_below(file.parent))

    def _pairs(self, folder: Path, files: list[Path]) -> Pairs:
        pairs = {file: self._nearby(file) for file in files}
        if any(pairs.values()) or not absolute(folder).is_relative_to(absolute(self._root)):
            return pairs
        return {file: self._anywhere(file) for file in files}

    def _nearby(self, file: Path) -> list[Path]:
        images = self._by_place.get((*self._place_of(file.parent), folded(file.stem)), [])
        return [image for image in images if image.parent == file.parent] or images

    def _anywhere(self, file: Path) -> list[Path]:
        images, split = self._by_name.get(folded(file.stem), []), self.split_of(file)
        return [image for image in images if not split or self.split_of(image) in (split, None)]

    def _names_below(self, folder: Path) -> tuple[str, ...]:
        return folder.parts[len(self._root.parts) :] if folder.is_relative_to(self._root) else ()


def _place_of(folder: Path) -> tuple[str, ...]:
    """images/train, labels/train and train/labels are one place."""
    names = absolute(folder).parts
    return tuple(folded(name) for name in names if split_of(name) or not is_storage(name))
