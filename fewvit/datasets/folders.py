"""One folder per class, and how a label file's labels compare with those folders."""

from collections import defaultdict
from itertools import filterfalse
from pathlib import Path

from fewvit.datasets.examples import Dataset, Example, clean_label, merged_spellings
from fewvit.datasets.filing import UNKNOWN_FOLDER, label_of
from fewvit.datasets.formats.columns import is_image_name, key_of
from fewvit.datasets.formats.reading import Labels
from fewvit.datasets.paths import absolute
from fewvit.datasets.tree import SPLITS, Tree, is_container, split_of
from fewvit.errors import listing, log, plural
from fewvit.images.sources import box_of, path_of

CLASS_FOLDERS = "one folder per class"
ONE_FOLDER = "one class, named after the folder"


def read_folders(tree: Tree) -> Dataset:
    root, (top, *inner) = tree.root, tree.folders
    named = {folder.path.relative_to(root).as_posix(): folder for folder in inner}
    unknown = [named.pop(name) for name in list(named) if UNKNOWN_FOLDER in name.split("/")]
    if unlabelled := sum(len(folder.images) for folder in unknown):
        log.info(f"Leaving out {plural(unlabelled, 'image')} in {UNKNOWN_FOLDER}.")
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
    labelled = ((clean_label(label_of(name)), images) for name, images in filled.items())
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


class Filing:
    """The class that each image would have by its folder."""

    def __init__(self, folders: Dataset) -> None:
        self.has_classes = names_classes(folders)
        self._classes = {absolute(example.image): example.label for example in folders.examples}

    def coverage(self, labels: Labels) -> float:
        """Return the share of the folders' images that the file labels."""
        return len(self._shared(labels)) / max(1, len(self._classes))

    def is_named_by(self, labels: Labels, wholly: bool) -> bool:
        """Unless `wholly`, the label apple names the folder fruit/apple too."""
        pairs = self._pairs(labels)
        names = (
            (label, [folder] if wholly else [folder, folder.rpartition("/")[2]])
            for label, folder in pairs
        )
        return bool(pairs) and all(key_of(label) in map(key_of, own) for label, own in names)

    def is_numbered_by(self, labels: Labels) -> bool:
        pairs = self._pairs(labels)
        numbers, folders = {label for label, _ in pairs}, {folder for _, folder in pairs}
        is_one_to_one = len(numbers) == len(folders) == len(pairs) > 0
        return self.has_classes and is_one_to_one and all(map(str.isdigit, numbers))

    def is_other_table(self, labels: Labels, is_named: bool) -> bool:
        """Whether it lists splits, checksums, ids, or the names of numbered classes.

        `is_named` says that its name is that of a label file.
        """
        rows, has_no_header = labels.listing.rows, (labels.listing.column or "").isdigit()
        if all(row.label.strip().lower() in SPLITS for row in rows):
            return True
        are_unique = len({row.label for row in rows}) == len(rows)
        if any(is_image_name(row.file) for row in rows):
            return are_unique and has_no_header and not is_named
        return not labels.examples or (are_unique and len(rows) < len(self._classes))

    def _shared(self, labels: Labels) -> dict[Path, tuple[str, str]]:
        """Return the label and the folder's class of each image that both have."""
        given = {absolute(Path(path_of(e.image) or "")): e.label for e in labels.examples}
        shared = [image for image in given if image in self._classes]
        return {image: (given[image], self._classes[image]) for image in shared}

    def _pairs(self, labels: Labels) -> set[tuple[str, str]]:
        """Boxes are other photos than the folders hold, so they pair with none."""
        has_boxes = any(box_of(example.image) for example in labels.examples)
        return set() if has_boxes else set(self._shared(labels).values())
