"""Reading a folder: by its one label file, or else by its class folders."""

import shlex
from dataclasses import replace
from pathlib import Path

from fewvit.datasets.examples import Dataset
from fewvit.datasets.folder_names import MASK_FOLDERS, split_of_folders
from fewvit.datasets.folders import Filing, false_classes, read_folders
from fewvit.datasets.formats.class_names import ClassNames
from fewvit.datasets.formats.columns import key_of
from fewvit.datasets.formats.matching import UNLABELLED
from fewvit.datasets.formats.source import Request
from fewvit.datasets.label_files import LabelFile, Search
from fewvit.datasets.paths import absolute
from fewvit.datasets.problems import Cause, problems_of
from fewvit.datasets.tree import Tree, walk
from fewvit.errors import FewvitError, listing

NO_COLUMN = "none"
USE_FOLDERS = f"To take the classes from the folders instead, add --label-column {NO_COLUMN}"
UNLISTED = Cause(
    "image", "that the label file does not list", "Label each, or give that file as DATA"
)
UNUSED = Cause(
    "file",
    "that may hold other labels than the class folders",
    f"To use it, give it as DATA. {USE_FOLDERS}",
    outcome="Not using",
)


def read_folder(
    root: Path, request: Request, names: ClassNames | None = None, needs_labels: bool = True
) -> Dataset:
    """`names` come from a data.yaml that was given in place of the folder."""
    tree = walk(root)
    folders = read_folders(tree)
    if request.label_column == NO_COLUMN:
        return folders
    search = Search(tree, filing := Filing(folders), request)
    found = search.yolo_files(names) if names else search.label_files()
    found = [file for file in found if file.is_inside or needs_labels]
    if not found and search.doubts and needs_labels and (names or not filing.has_classes):
        raise FewvitError(f"{search.doubts[0]}\n{USE_FOLDERS}.")
    agreeing = [file for file in found if _agrees(file, filing, request)]
    rivals = [file for file in found if file not in agreeing]
    if filing.has_classes:
        unsure = [file for file in rivals if not (file.has_usual_name or file.has_label_column)]
        folders.problems += problems_of(UNUSED, (f.path for f in unsure if _makes_classes(f)))
        rivals = [file for file in rivals if file not in unsure]
    if not rivals:
        folders.problems += false_classes(tree)
        return _with_groups(folders, agreeing)
    _require_one(rivals, root)
    if filing.has_classes and not request.label_column:
        _require_plain(rivals[0], filing)
    return _by_files(rivals, tree, filing)


def _agrees(file: LabelFile, filing: Filing, request: Request) -> bool:
    examples = file.labels.dataset.examples if file.labels else []
    is_coding = not request.label_column and filing.is_numbered_by(examples)
    return is_coding or filing.agrees_with(examples, wholly=file.is_inside)


def _makes_classes(file: LabelFile) -> bool:
    """A list of sizes or checksums gives each image a value of its own."""
    labels = [row.label for row in file.labels.listing.rows] if file.labels else []
    return not 1 < len(labels) == len(set(labels))


def _require_one(files: list[LabelFile], root: Path) -> None:
    """Files of one name in several folders are one label file, unless the folders are splits."""
    paths = [file.path for file in files]
    splits = {split_of_folders(path.parent.parts[len(root.parts) :]) for path in paths} - {None}
    if len({path.name for path in paths}) > 1 or len(splits) > 1:
        raise FewvitError(
            f"{root} has {len(paths)} label files: {listing(paths, 5)}. Give one of them as DATA, "
            f"or move the others away. {USE_FOLDERS}."
        )
    for file in files:
        if file.error:
            raise FewvitError(f"{file.error}\n{USE_FOLDERS}.")
        if not file.is_inside:
            raise FewvitError(
                f"{file.path} labels the images in {root}. Give that file in place of the folder. "
                f"{USE_FOLDERS}."
            )


def _require_plain(file: LabelFile, filing: Filing) -> None:
    """Class folders give way to a table only if both its name and its column's say so.

    They give way to a labelling tool's files unless they tell more classes apart.
    """
    if not (labels := file.labels):
        return
    if file.is_set and filing.is_finer_than(labels.dataset.examples):
        raise FewvitError(
            f"The files {file.path} have fewer classes than the folders that hold their images. "
            f"To use those files, add --label-column name. {USE_FOLDERS}."
        )
    if not (column := labels.listing.column):
        return
    is_meant = file.has_usual_name or labels.listing.has_folder_column
    is_plain = is_meant and file.has_label_column and key_of(column) != "text"
    if not (is_plain or filing.agrees_with(labels.dataset.examples, wholly=False)):
        raise FewvitError(
            f"The column {column!r} of {file.path} disagrees with the class folders. To use "
            f"that column, add --label-column {shlex.quote(column)}. {USE_FOLDERS}."
        )


def _with_groups(folders: Dataset, agreeing: list[LabelFile]) -> Dataset:
    """A file that agrees with the folders may still give groups."""
    listed = (each for file in agreeing if file.labels for each in file.labels.dataset.examples)
    if groups := {absolute(example.image): example.group for example in listed if example.group}:
        folders.examples = [
            replace(each, group=groups.get(absolute(each.image))) for each in folders.examples
        ]
    if agreeing:
        folders.layout += f", in agreement with {listing([file.path for file in agreeing], 2)}"
    return folders


def _by_files(files: list[LabelFile], tree: Tree, filing: Filing) -> Dataset:
    parts, is_set = [file.labels for file in files if file.labels], files[0].is_set
    whole = Dataset([], parts[0].dataset.layout, [*tree.problems] if is_set else [])
    for part in parts:
        whole.examples += part.dataset.examples
        whole.problems += part.dataset.problems
        whole.backgrounds += part.dataset.backgrounds
        whole.crowds += part.dataset.crowds
    listed = {absolute(problem.image) for problem in whole.problems if problem.image}
    listed = listed.union(*(part.listed for part in parts))
    unlisted = (image for image in tree.images if absolute(image) not in listed)
    # A tool that writes a file for each image writes none for an image with no object.
    cause = UNLABELLED if is_set and not filing.has_classes else UNLISTED
    whole.problems += problems_of(cause, (i for i in unlisted if _needs_label(i, tree.root)))
    if not is_set:
        names = listing([file.path.relative_to(tree.root).as_posix() for file in files], 2)
        whole.layout = f"{names} ({whole.layout})"
    return whole


def _needs_label(image: Path, root: Path) -> bool:
    """A mask needs none, and a competition gives none for its test images."""
    folders = image.relative_to(root).parent.parts
    return split_of_folders(folders) != "test" and not any(map(MASK_FOLDERS.fullmatch, folders))
