"""Reading a folder: by its label file, or else by its class folders.

A label file is any file in or beside the folder that gives a label to an image in it.
"""

import json
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fewvit.datasets.examples import Dataset
from fewvit.datasets.folder_names import (
    LABEL_FOLDERS,
    MASK_FOLDERS,
    SPLITS,
    is_container,
    split_of_folders,
    words_of,
)
from fewvit.datasets.folders import Filing, false_classes, read_folders
from fewvit.datasets.formats import class_names, sidecars, workbook
from fewvit.datasets.formats.class_names import ClassNames
from fewvit.datasets.formats.columns import RivalsError, is_image_name, key_of
from fewvit.datasets.formats.finder import Catalogue, Finder, folded, is_within, parent_of
from fewvit.datasets.formats.matching import UNLABELLED, Labels
from fewvit.datasets.formats.reading import LabelFileError, read_labels
from fewvit.datasets.formats.sidecars import Sidecars
from fewvit.datasets.formats.source import (
    SUFFIXES,
    WORKBOOK_SUFFIXES,
    YAML_SUFFIXES,
    NoLabelsError,
    OtherShapeError,
    Request,
    Source,
)
from fewvit.datasets.paths import absolute
from fewvit.datasets.problems import Cause, Problem
from fewvit.datasets.tree import Tree, walk
from fewvit.errors import FewvitError, listing
from fewvit.files import open_ordinary

NO_COLUMN = "none"
USE_FOLDERS = f"To take the classes from the folders instead, add --label-column {NO_COLUMN}"
LABEL_WORDS = {"label", "labels", "annotation", "annotations", "metadata", "classes", "instances"}
LABEL_WORDS |= {"gt", "groundtruth", "truth", "gallery", *SPLITS}
UNREAD_SUFFIXES = (".xls", ".ods", ".parquet", ".mat")
START_BYTES = 2**18
SEPARATORS = re.compile(r"""[\s,;:|"'/\\<>\[\]]+""")
# What `predict` and `index list` write. It holds answers, which must not pass for labels.
OWN_OUTPUT = re.compile(
    r'"path","label","confidence","unknown"'
    r'|\{"path": .*"(confidence|error)": '
    r'|\{"id": \d+, "label": .*"path": .*"group": '
)
UNLISTED = Cause(
    "image", "that the label file does not list", "Label each, or give that file as DATA"
)
UNUSED = Cause(
    "file",
    "that may hold other labels than the class folders",
    f"To use it, give it as DATA. {USE_FOLDERS}",
    outcome="Not using",
)


@dataclass
class Candidate:
    """A label file, or one that seems to be and cannot be read."""

    path: Path
    labels: Labels | None = None
    error: LabelFileError | None = None
    is_sidecar: bool = False

    @property
    def is_named(self) -> bool:
        return not LABEL_WORDS.isdisjoint(words_of(self.path.stem))

    @property
    def has_label_column(self) -> bool:
        if self.error and isinstance(rivals := self.error.__cause__, RivalsError):
            return rivals.are_named
        return bool(self.labels and self.labels.listing.is_explicit)

    @property
    def makes_classes(self) -> bool:
        """A list of sizes or checksums gives each image a value of its own."""
        labels = [row.label for row in self.labels.listing.rows] if self.labels else []
        return not 1 < len(labels) == len(set(labels))


def read_folder(
    root: Path, request: Request, names: ClassNames | None = None, needs_labels: bool = True
) -> Dataset:
    """`names` come from a data.yaml that was given in place of the folder."""
    tree = walk(root)
    folders = read_folders(tree)
    if request.label_column == NO_COLUMN:
        return folders
    search = _Search(tree, Filing(folders), request)
    found = search.label_files(names)
    if not needs_labels:
        found = [each for each in found if each.is_sidecar or search.is_inside(each.path)]
    agreeing = [each for each in found if search.agrees(each)]
    rivals = [each for each in found if each not in agreeing]
    if search.filing.has_classes:
        unsure = [each for each in rivals if not (each.is_named or each.has_label_column)]
        folders.problems += [
            Problem(UNUSED, str(each.path)) for each in unsure if each.makes_classes
        ]
        rivals = [each for each in rivals if each not in unsure]
    elif needs_labels and not found and search.doubts:
        raise FewvitError(f"{search.doubts[0]}\n{USE_FOLDERS}.")
    if rivals:
        return _by_files(_only(rivals, search), search)
    folders.problems += false_classes(tree)
    return _with_groups(folders, agreeing)


def _only(found: list[Candidate], search: "_Search") -> list[Candidate]:
    """Files of one name in several folders are one label file, unless the folders are splits."""
    root, paths = search.tree.root, [each.path for each in found]
    splits = {split_of_folders(path.parent.parts) for path in paths} - {None}
    if len({path.name for path in paths}) > 1 or len(splits) > 1:
        raise FewvitError(
            f"{root} has {len(paths)} label files: {listing(paths, 5)}. Give one of them as DATA, "
            f"or move the others away. {USE_FOLDERS}."
        )
    for each in found:
        if each.error:
            raise FewvitError(f"{each.error}\n{USE_FOLDERS}.")
        if not (each.is_sidecar or search.is_inside(each.path)):
            raise FewvitError(
                f"{each.path} labels the images in {root}. Give that file in place of the folder. "
                f"{USE_FOLDERS}."
            )
    if search.filing.has_classes and not search.request.label_column:
        _require_plain(found[0], search.filing)
    return found


def _require_plain(candidate: Candidate, filing: Filing) -> None:
    """Class folders give way to a table only if both its name and its column's say so."""
    if not (labels := candidate.labels) or not (column := labels.listing.column):
        return
    is_plain = candidate.is_named and candidate.has_label_column and key_of(column) != "text"
    if not (is_plain or filing.agrees_with(labels.dataset.examples, wholly=False)):
        raise FewvitError(
            f"The column {column!r} of {labels.path} disagrees with the class folders. To use "
            f"that column, add --label-column {shlex.quote(column)}. {USE_FOLDERS}."
        )


def _with_groups(folders: Dataset, agreeing: list[Candidate]) -> Dataset:
    """A file that agrees with the folders may still give groups."""
    listed = (e for each in agreeing if each.labels for e in each.labels.dataset.examples)
    if groups := {absolute(example.image): example.group for example in listed if example.group}:
        folders.examples = [
            replace(each, group=groups.get(absolute(each.image))) for each in folders.examples
        ]
    if agreeing:
        folders.layout += f", in agreement with {listing([each.path for each in agreeing], 2)}"
    return folders


def _by_files(chosen: list[Candidate], search: "_Search") -> Dataset:
    parts, is_sidecar = [each.labels for each in chosen if each.labels], chosen[0].is_sidecar
    root, whole = search.tree.root, Dataset([], parts[0].dataset.layout)
    for part in parts:
        whole.examples += part.dataset.examples
        whole.problems += part.dataset.problems
        whole.backgrounds += part.dataset.backgrounds
    listed = {absolute(problem.image) for problem in whole.problems if problem.image}
    listed = listed.union(*(part.listed for part in parts))
    whole.problems += search.tree.problems if is_sidecar else []
    # A tool that writes a file for each image writes none for an image with no object.
    cause = UNLABELLED if is_sidecar and not search.filing.has_classes else UNLISTED
    for image in search.tree.images:
        if absolute(image) not in listed and _needs_label(image.relative_to(root)):
            whole.problems.append(Problem(cause, str(image)))
    if not is_sidecar:
        names = listing([part.path.relative_to(root).as_posix() for part in parts], 2)
        whole.layout = f"{names} ({whole.layout})"
    return whole


def _needs_label(image: Path) -> bool:
    """A mask needs none, and a competition gives none for its test images."""
    folders = image.parent.parts
    return split_of_folders(folders) != "test" and not any(map(MASK_FOLDERS.fullmatch, folders))


class _Search:
    def __init__(self, tree: Tree, filing: Filing, request: Request) -> None:
        self.tree, self.filing, self.request = tree, filing, request
        self._catalogue, self._root = Catalogue(tree.images), absolute(tree.root)
        self._images = set(map(absolute, tree.images))
        self._names = {_last_word(spelt) for i in tree.images for spelt in _spellings(i.name)}
        self._stems = {_last_word(spelt) for i in tree.images for spelt in _spellings(i.stem)}
        self.doubts: list[str] = []  # Why files that are about the images give no labels.

    def is_inside(self, file: Path) -> bool:
        return absolute(file).is_relative_to(self._root)

    def agrees(self, candidate: Candidate) -> bool:
        examples = candidate.labels.dataset.examples if candidate.labels else []
        is_coding = not self.request.label_column and self.filing.is_numbered_by(examples)
        return is_coding or self.filing.agrees_with(examples, self.is_inside(candidate.path))

    def label_files(self, names: ClassNames | None) -> list[Candidate]:
        """Look beside the folder only if there is none in it."""
        inside, beside = self.tree.others, _files_beside(self.tree.root, self.request.fence)
        per_image = Sidecars(self.tree, inside + beside, self.request)
        if names:
            labels = per_image.read(".txt", names)
            self.doubts.append(f"No image in {self.tree.root} has a YOLO file of labels.")
            return [Candidate(labels.path, labels, is_sidecar=True)] if labels else []
        sets = filter(None, map(per_image.read, sidecars.READERS))
        found = [Candidate(labels.path, labels, is_sidecar=True) for labels in sets]
        found += self._among(inside, per_image)
        found = found or list(self._among(beside, per_image))
        named = list(filter(per_image.has, inside + beside))
        if not found and 2 * len(named) >= len(self._images) > 0:
            self.doubts += per_image.faults
            self.doubts.append(
                f"{named[0]} and others are named after the images, but hold no labels of YOLO, "
                "Pascal VOC or LabelMe. If they hold labels, export those as COCO or CSV."
            )
        return found

    def _among(self, files: list[Path], per_image: Sidecars) -> Iterator[Candidate]:
        for candidate in map(Candidate, files):
            file = candidate.path
            is_of_one_image = per_image.has(file) and file.stem.lower() not in LABEL_WORDS
            if not is_of_one_image and (found := self._tried(candidate)):
                yield found

    def _tried(self, candidate: Candidate) -> Candidate | None:
        file, is_inside = candidate.path, self.is_inside(candidate.path)
        is_sample = "submission" in words_of(file.stem)  # A competition's, of answers.
        if is_sample or file.suffix.lower() not in (*SUFFIXES, *UNREAD_SUFFIXES):
            return None
        start = _start_of(file)
        mentions = self._mentions(start or "", candidate)
        may_be_notes = file.suffix.lower() in (".txt", *YAML_SUFFIXES) and not candidate.is_named
        if OWN_OUTPUT.match(start or "") or not (mentions or (is_inside and not may_be_notes)):
            return None
        try:
            labels = self._read(file)
        except LabelFileError as error:
            return self._failed(replace(candidate, error=error), mentions, start is None)
        has_names = any(is_image_name(row.file) for row in labels.listing.rows)
        is_meant = mentions or has_names or (candidate.is_named and not _names_classes(file))
        if is_meant and not self._images.isdisjoint(labels.listed):
            return replace(candidate, labels=labels)
        if is_inside and (has_names or candidate.is_named):
            self.doubts.append(f"The label file {file} names none of the images beside it.")
        return None

    def _failed(self, candidate: Candidate, mentions: bool, is_opaque: bool) -> Candidate | None:
        """A file that cannot be read counts if it mentions the images.

        One that cannot even be searched for their names counts if it is named like a label file.
        """
        cause = candidate.error and candidate.error.__cause__
        has_none = isinstance(cause, NoLabelsError) and not isinstance(cause, OtherShapeError)
        is_inside = self.is_inside(candidate.path)
        if is_inside and (candidate.is_named if is_opaque else mentions and not has_none):
            return candidate
        if (is_inside or not has_none) and (mentions or is_opaque or candidate.is_named):
            self.doubts.append(str(candidate.error))
        return None

    def _mentions(self, text: str, candidate: Candidate) -> bool:
        """One image's name is enough in a likely file. Any other must name half of them.

        So must a file of names with no extension, since those may be any word or number.
        """
        words, file = set(SEPARATORS.split(folded(text))), candidate.path
        is_likely = candidate.is_named or (self.is_inside(file) and file.suffix.lower() != ".txt")
        count = max(len(words & self._names), len(words & self._stems))
        is_most = count > 0 and 2 * count >= min(len(self._stems), 100)
        return is_most or (is_likely and not words.isdisjoint(self._names))

    def _read(self, file: Path) -> Labels:
        """Of several columns that could be the label, take one that the folders confirm."""
        source = Source(file, Finder(file, self._catalogue, self.request.fence))
        try:
            return read_labels(source, self.request)
        except LabelFileError as error:
            if self.filing.has_classes and isinstance(error.__cause__, RivalsError):
                for column in error.__cause__.rivals:
                    with suppress(LabelFileError):
                        labels = read_labels(source, self.request._replace(label_column=column))
                        if self.filing.agrees_with(labels.dataset.examples, wholly=False):
                            return labels
            raise


def _names_classes(file: Path) -> bool:
    with suppress(FewvitError):
        return bool(class_names.read(file))
    return False


def _files_beside(root: Path, fence: Path | None) -> list[Path]:
    """Look in the folder above, and in the next if they are named like images/train."""
    above, name = [parent_of(root)], absolute(root).name
    if is_container(name) or is_container(absolute(above[0]).name):
        above.append(parent_of(above[0]))
    apart = [each for folder in above for each in _entries(folder, fence)]
    apart = [folder for folder in apart if folder.name.lower() in LABEL_FOLDERS]
    places = [*above, *apart, *(folder / name for folder in apart)]
    others = (place for place in places if absolute(place) != absolute(root))
    return [file for place in others for file in _entries(place, fence) if file.suffix]


def _entries(folder: Path, fence: Path | None) -> list[Path]:
    with suppress(OSError):
        if is_within(folder, fence):
            return sorted(each for each in folder.iterdir() if not each.name.startswith((".", "~")))
    return []


def _spellings(name: str) -> tuple[str, str]:
    return name, json.dumps(name)[1:-1]


def _last_word(name: str) -> str:
    return SEPARATORS.split(folded(name))[-1]


def _start_of(file: Path) -> str | None:
    """Return enough to see what it is about, in any encoding, or None if there is no telling."""
    with suppress(OSError, ValueError):
        if file.suffix.lower() in WORKBOOK_SUFFIXES:
            return "".join(text[:START_BYTES] for text in workbook.sheets_of(file).values())
        if file.suffix.lower() in SUFFIXES:
            with open_ordinary(file) as stream:
                return stream.read(START_BYTES).replace(b"\0", b"").decode("utf-8-sig", "ignore")
    return None
