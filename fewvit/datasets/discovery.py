"""Reading a folder: by the label file that it holds, or else by its class folders."""

import shlex
from dataclasses import replace
from pathlib import Path

from fewvit.datasets.examples import Dataset
from fewvit.datasets.folders import Filing, read_folders
from fewvit.datasets.formats.columns import key_of
from fewvit.datasets.formats.finder import Catalogue, Finder, absolute
from fewvit.datasets.formats.reading import read_labels
from fewvit.datasets.formats.source import Source
from fewvit.datasets.nearby import Candidate, Survey
from fewvit.datasets.splits import is_container, split_of
from fewvit.datasets.tree import Tree, walk
from fewvit.errors import FewvitError, listing, log, plural
from fewvit.images.sources import path_of

LABEL_FILE = "annotations.json"  # At the top of a folder, it wins over all else.
NO_COLUMN = "none"
USE_FOLDERS = f"To take the classes from the folders instead, add --label-column {NO_COLUMN}."


def read_folder(root: Path, label_column: str | None, beside: bool = True) -> Dataset:
    """`beside` also looks for label files in the folder above."""
    tree = walk(root)
    folders = read_folders(tree)
    if label_column == NO_COLUMN:
        return folders
    filing = Filing(folders)
    found = list(Survey(tree, filing, label_column).candidates(beside))
    if (top := root / LABEL_FILE).is_file():
        labels = read_labels(Source(top, Finder(top, Catalogue(tree.images))), label_column)
        return _by_files([Candidate(top, True, True, labels=labels)], found, tree)
    rivals = [candidate for candidate in found if not candidate.agrees]
    if filing.has_classes:
        rivals = [each for each in rivals if each.is_sure and not each.is_last_resort]
    if not rivals:
        return _by_folders(folders, found)
    chosen = _usable(_likeliest(rivals), root)
    if filing.has_classes and not label_column:
        _require_plain(chosen[0], filing)
    return _by_files(chosen, found, tree)


def _likeliest(rivals: list[Candidate]) -> list[Candidate]:
    """Prefer files inside, and of those the ones whose label column is not a guess."""
    inside = [each for each in rivals if each.is_inside and not each.is_last_resort]
    unguessed = [each for each in inside if each.has_label_column or each.error]
    return unguessed or inside or [min(rivals, key=lambda each: each.labels is None)]


def _usable(candidates: list[Candidate], root: Path) -> list[Candidate]:
    paths = [candidate.path for candidate in candidates]
    # One metadata.csv in each folder is one data set, unless the folders are its splits.
    splits = {split_of(part) for path in paths for part in path.parent.parts if is_container(part)}
    if len({path.name for path in paths}) > 1 or len(splits - {None}) > 1:
        raise FewvitError(
            f"{root} holds {len(paths)} label files: {listing(paths, 5)}. Give one of them in "
            f"place of the folder. {USE_FOLDERS}"
        )
    for candidate in candidates:
        if candidate.error:
            raise FewvitError(f"{candidate.error}\n{USE_FOLDERS}")
        if not candidate.is_inside:
            raise FewvitError(
                f"{candidate.path} labels the images in {root}. Give that file in place of the "
                f"folder. {USE_FOLDERS}"
            )
    return candidates


def _require_plain(candidate: Candidate, filing: Filing) -> None:
    """Class folders give way only if both the file's name and its column say that they should."""
    if not (labels := candidate.labels) or not (column := labels.listing.column):
        return
    are_captions = key_of(column) == "text"
    is_plain = candidate.is_named and candidate.has_label_column and not are_captions
    if not (is_plain or filing.is_named_by(labels, wholly=False)):
        raise FewvitError(
            f"The column {column!r} of {labels.path} disagrees with the class folders. To use "
            f"that column, add --label-column {shlex.quote(column)}. {USE_FOLDERS}"
        )


def _by_folders(folders: Dataset, found: list[Candidate]) -> Dataset:
    """A file that agrees with the folders may still give groups."""
    agreeing = [each.labels for each in found if each.agrees and each.is_inside and each.labels]
    groups = {absolute(e.image): e.group for labels in agreeing for e in labels.examples if e.group}
    if groups:
        folders.examples = [
            replace(e, group=groups.get(absolute(e.image))) for e in folders.examples
        ]
    if confirming := [each.path for each in found if each.agrees]:
        folders.layout += f", in agreement with {listing(confirming, 2)}"
    for each in found:
        if each.is_last_resort:  # Captions lie beside photos too, and must not stop a strict run.
            log.warning(_unused(each))
        elif not each.agrees:
            folders.remarks.append(_unused(each))
    return folders


def _by_files(chosen: list[Candidate], found: list[Candidate], tree: Tree) -> Dataset:
    parts = [candidate.labels.dataset() for candidate in chosen if candidate.labels]
    paths = [candidate.path for candidate in chosen]
    examples = [example for part in parts for example in part.examples]
    remarks = [remark for part in parts for remark in part.remarks]
    others = [each for each in found if each.path not in paths and not each.is_last_resort]
    remarks += map(_unused, others)
    listed = {absolute(Path(path_of(example.image) or "")) for example in examples}
    unlisted = [image for image in tree.images if absolute(image) not in listed]
    tests = {image for image in unlisted if _is_for_testing(image.relative_to(tree.root))}
    if tests:
        log.info(f"Leaving out {plural(len(tests), 'unlabelled test image')}.")
    if unlisted := [image for image in unlisted if image not in tests]:
        remarks.append(
            f"Leaving out {plural(len(unlisted), 'image')} that {listing(paths, 2)} does not "
            f"label: {listing(unlisted, 5)}. Label them, or give that file in place of the folder."
        )
    names = listing([path.relative_to(tree.root).as_posix() for path in paths], 2)
    return Dataset(examples, f"{names} ({parts[0].layout})", remarks)


def _is_for_testing(image: Path) -> bool:
    return any(is_container(part) and split_of(part) == "test" for part in image.parent.parts)


def _unused(candidate: Candidate) -> str:
    if candidate.error:
        return f"Not using {candidate.path}. {candidate.error}"
    if candidate.is_last_resort:
        return f"Not using {candidate.path}, since none of its rows could be matched with an image."
    return f"Not using {candidate.path}, which may hold labels. To use it, give it as DATA."
