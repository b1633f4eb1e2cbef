"""One folder per class, and how a label file's labels compare with those folders."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import filterfalse
from pathlib import Path

from fewvit.datasets.examples import Dataset, Example, clean_label, merged_spellings
from fewvit.datasets.filing import NO_CLASSES, label_of
from fewvit.datasets.folder_names import (
    IMAGE_FOLDERS,
    MASK_FOLDERS,
    SPLITS,
    is_container,
    is_of_a_format,
    split_of,
    words_of,
)
from fewvit.datasets.formats.columns import key_of
from fewvit.datasets.paths import absolute
from fewvit.datasets.problems import Cause, Grade, Problem, problems_of
from fewvit.datasets.tree import Tree
from fewvit.errors import log, plural
from fewvit.images.sources import Crop, path_of

CLASS_FOLDERS = "one folder per class"
ONE_FOLDER = "one class, named after the folder"
IF_CLASSES = "If these really are classes, add --label-column none"
EMPTY = Cause("empty class folder", "with no images", "Fill or remove each")
WITHOUT_IMAGES = Cause("folder", "with files but no images", "", Grade.REMARK)
LOOSE = Cause("loose image", "beside the class folders", "Move each into a class folder")
SPLIT_FOLDER = Cause(
    "folder",
    "named like a split, such as train and test",
    f"Give the one that you mean as DATA. {IF_CLASSES}",
    Grade.FATAL,
)
FORMAT_FOLDER = Cause(
    "folder",
    "named for a format and not for a class",
    f"Add the label files, or put each class's photos in a folder of its own. {IF_CLASSES}",
    Grade.FATAL,
)


def read_folders(tree: Tree) -> Dataset:
    root, (top, *inner) = tree.root, tree.folders
    named = {folder.path.relative_to(root).as_posix(): folder for folder in inner}
    for skipped in NO_CLASSES:
        inside = [named.pop(name) for name in list(named) if skipped in name.split("/")]
        if unlabelled := sum(len(folder.images) for folder in inside):
            log.info(f"Leaving out {plural(unlabelled, 'image')} in {skipped}.")
    filled = {name: folder.images for name, folder in named.items() if folder.images}
    problems = [*tree.problems, *merged_spellings(filled)]
    for name, folder in named.items():
        if folder.may_be_class and not folder.images and not is_container(folder.path.name):
            problems.append(Problem(WITHOUT_IMAGES if folder.others else EMPTY, name))
    if not filled:
        label = clean_label(root.resolve().name) if top.images else ""
        examples = [Example(image, label) for image in top.images]
        return Dataset(examples, ONE_FOLDER, problems)
    labelled = ((clean_label(label_of(name)), images) for name, images in filled.items())
    examples = [Example(image, label) for label, images in labelled for image in images]
    return Dataset(examples, CLASS_FOLDERS, problems + problems_of(LOOSE, top.images))


def false_classes(tree: Tree) -> Iterator[Problem]:
    """Find the folders that would be read as classes, but are splits or parts of a format."""
    filled = {folder.path for folder in tree.folders[1:] if folder.images}
    siblings: dict[Path, set[Path]] = defaultdict(set)
    for path in filled:
        for depth, folder in enumerate((path, *path.parents)):
            if depth < len(path.parts) - len(tree.root.parts):
                siblings[folder.parent].add(folder)
    names = (name for path in filled for name in path.relative_to(tree.root).parts)
    are_nameless = all(map(is_container, names))
    for _, folders in sorted(siblings.items()):
        if splits := _splits_among(folders):
            yield from problems_of(SPLIT_FOLDER, splits)
        elif (are_nameless and folders <= filled) or _is_format(folders):
            yield from problems_of(FORMAT_FOLDER, sorted(folders))


def _splits_among(folders: set[Path]) -> list[Path]:
    """train may be a vehicle, but not beside test. Nor is seg_train beside seg_test."""
    by_rest = defaultdict(list)
    for folder in sorted(each for each in folders if split_of(each.name)):
        rest = [word for word in words_of(folder.name) if word not in SPLITS]
        by_rest["" if is_container(folder.name) else " ".join(rest)].append(folder)
    if len(folders) > 1 and any(split_of(folder.name) != "train" for folder in by_rest[""]):
        return by_rest[""]
    paired = (alike for alike in by_rest.values() if len({split_of(f.name) for f in alike}) > 1)
    return next(paired, [])


def _is_format(folders: set[Path]) -> bool:
    """photos may be a class beside drawings, but images is none beside masks."""
    names = [folder.name for folder in folders]
    is_beside_images = len(names) > 1 and any(name.lower() in IMAGE_FOLDERS for name in names)
    return is_beside_images or any(map(MASK_FOLDERS.fullmatch, names))


class Filing:
    """The class that each image would have by its folder."""

    def __init__(self, folders: Dataset) -> None:
        self._classes = {absolute(example.image): example.label for example in folders.examples}
        paths = (label.split("/") for label in set(self._classes.values()))
        # Whether the folders differ by more than such names as images and train.
        self.has_classes = len({tuple(filterfalse(is_of_a_format, parts)) for parts in paths}) > 1

    def agrees_with(self, examples: list[Example], wholly: bool = True) -> bool:
        """Unless `wholly`, the label apple names the folder fruit/apple too."""
        pairs = self._pairs(examples)
        names = (
            (label, [folder] if wholly else [folder, folder.rpartition("/")[2]])
            for label, folder in pairs
        )
        return bool(pairs) and all(key_of(label) in map(key_of, own) for label, own in names)

    def is_numbered_by(self, examples: list[Example]) -> bool:
        pairs = self._pairs(examples)
        numbers, folders = {label for label, _ in pairs}, {folder for _, folder in pairs}
        is_one_to_one = len(numbers) == len(folders) == len(pairs) > 0
        return is_one_to_one and all(map(str.isdigit, numbers))

    def is_finer_than(self, examples: list[Example]) -> bool:
        """Whether the folders divide the classes, as breeds do boxes that all say dog."""
        pairs = {(e.label, self._classes.get(absolute(path_of(e.image) or ""))) for e in examples}
        labels, folders = {label for label, _ in pairs}, {folder for _, folder in pairs}
        return len(labels) < len(folders) == len(pairs)

    def _pairs(self, examples: list[Example]) -> set[tuple[str, str]]:
        """Pair labels with folders. Boxes are other photos than the folders hold."""
        if not self.has_classes or any(isinstance(example.image, Crop) for example in examples):
            return set()
        pairs = ((e.label, self._classes.get(absolute(e.image))) for e in examples)
        return {(label, folder) for label, folder in pairs if folder}
