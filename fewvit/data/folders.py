"""One folder per class."""

from collections import defaultdict
from itertools import filterfalse
from pathlib import Path

from fewvit.data.example import Dataset, Example, clean_label
from fewvit.data.spellings import merged_spellings
from fewvit.data.splits import is_container, split_of
from fewvit.data.tree import Tree
from fewvit.errors import listing, plural

CLASS_FOLDERS = "one folder per class"
ONE_FOLDER = "one class, named after the folder"


def read_folders(tree: Tree) -> Dataset:
    root, (top, *inner) = tree.root, tree.folders
    named = {folder.path.relative_to(root).as_posix(): folder for folder in inner}
    filled = {name: folder.images for name, folder in named.items() if folder.images}
    empty = [name for name, folder in named.items() if folder.may_be_class and not folder.images]
    remarks = [*tree.remarks, *merged_spellings(filled)]
    if empty:
        remarks.append(f"Leaving out empty classes, which hold no images: {listing(empty)}.")
    if not filled:
        examples = [Example(image, clean_label(root.resolve().name)) for image in top.images]
        return Dataset(examples, ONE_FOLDER, remarks, empty)
    if top.images:
        remarks.append(
            f"Leaving out {plural(len(top.images), 'loose image')} beside the class folders of "
            f"{root}: {listing([path.name for path in top.images], 5)}. Move each into a class "
            "folder."
        )
    if train := _training_folder(tree):
        remarks.append(
            f"{train.parent} holds train and test folders. They are read as separate classes, such "
            f"as {next(iter(filled))!r}; you probably want {train}."
        )
    labelled = ((clean_label(name), images) for name, images in filled.items())
    examples = [Example(image, label) for label, images in labelled for image in images]
    return Dataset(examples, CLASS_FOLDERS, remarks, empty)


def names_classes(folders: Dataset) -> bool:
    """Whether the folders differ by more than such names as images/ and train/."""
    paths = (label.split("/") for label in {example.label for example in folders.examples})
    return len({tuple(filterfalse(is_container, parts)) for parts in paths}) > 1


def _training_folder(tree: Tree) -> Path | None:
    """Find a train folder that has a test or a validation folder beside it."""
    splits: dict[Path, dict[str, Path]] = defaultdict(dict)
    for folder in tree.folders[1:]:
        if is_container(folder.path.name) and (split := split_of(folder.path.name)):
            splits[folder.path.parent][split] = folder.path
    return next((each["train"] for each in splits.values() if each.keys() > {"train"}), None)
