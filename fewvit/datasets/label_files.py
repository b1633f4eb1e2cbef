"""Finding a folder's label files.

The rule: a label file is any file in the folder, or else beside it, that labels its images.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fewvit.datasets.folder_names import LABEL_FOLDERS, SPLITS, is_container, words_of
from fewvit.datasets.folders import Filing
from fewvit.datasets.formats import class_names, sidecars
from fewvit.datasets.formats.class_names import ClassNames
from fewvit.datasets.formats.columns import RivalsError
from fewvit.datasets.formats.locator import Catalogue, Locator, folded, is_within, parent_of
from fewvit.datasets.formats.matching import Labels
from fewvit.datasets.formats.reading import LabelFileError, read_labels
from fewvit.datasets.formats.source import SUFFIXES, NoLabelsError, Request, Source
from fewvit.datasets.paths import absolute
from fewvit.datasets.tree import Tree
from fewvit.errors import FewvitError
from fewvit.files import open_ordinary
from fewvit.images.sources import path_of

LABEL_WORDS = {"label", "labels", "annotation", "annotations"}
USUAL_WORDS = LABEL_WORDS | {"metadata", "classes", "instances", "gt", "groundtruth", "truth"}
USUAL_WORDS |= {"gallery", *SPLITS}
SPREADSHEETS = (".csv", ".tsv", ".xlsx", ".xlsm", ".xls", ".ods", ".parquet", ".mat")
START_BYTES = 2**18
SEPARATORS = re.compile(r"""[\s,;:|"'/\\<>\[\]]+""")
# What `predict`, `detect` and `index list` write. It holds answers, as a submission does.
OWN_OUTPUT = re.compile(
    r'"path",("label","confidence"|"objects"),"unknown"'
    r'|\{"path": .*"(confidence|counts|error)": '
    r'|\{"id": \d+, "label": .*"path": .*"group": '
)


@dataclass(eq=False)
class LabelFile:
    """It has `labels`, or else an `error`. A set with one file for each image counts as one."""

    path: Path
    labels: Labels | None = None
    error: LabelFileError | None = None
    is_inside: bool = True
    is_set: bool = False

    @property
    def has_usual_name(self) -> bool:
        return not USUAL_WORDS.isdisjoint(words_of(self.path.stem))

    @property
    def has_label_column(self) -> bool:
        if self.error and isinstance(rivals := self.error.__cause__, RivalsError):
            return rivals.are_named
        return bool(self.labels and self.labels.listing.is_explicit)


class Search:
    """It gives every file to the readers."""

    def __init__(self, tree: Tree, filing: Filing, request: Request) -> None:
        self._filing, self._request, self._catalogue = filing, request, Catalogue(tree.images)
        self._images = set(map(absolute, tree.images))
        self._names = {SEPARATORS.split(folded(image.name))[-1] for image in tree.images}
        self._inside, self._beside = tree.others, _files_beside(tree.root, request.fence)
        self._sidecars = sidecars.Sidecars(tree, self._inside + self._beside, request)
        self.doubts: list[str] = []  # Why the files that were likely to be one are none.

    def label_files(self) -> list[LabelFile]:
        sets = filter(None, map(self._sidecars.read, sidecars.READERS))
        found = [LabelFile(labels.path, labels, is_set=True) for labels in sets]
        found += self._among(self._inside, is_inside=True)
        self.doubts += self._sidecars.why_none()
        return found or list(self._among(self._beside, is_inside=False))

    def yolo_files(self, names: ClassNames) -> list[LabelFile]:
        self.doubts.append(f"No image of {names.source.path} has a YOLO file of labels.")
        labels = self._sidecars.read(".txt", names)
        return [LabelFile(labels.path, labels, is_set=True)] if labels else []

    def _among(self, files: list[Path], is_inside: bool) -> Iterator[LabelFile]:
        for path in files:
            is_of_one_image = self._sidecars.has(path) and path.stem.lower() not in USUAL_WORDS
            is_part_of_set = is_of_one_image or "ImageSets" in path.parts[-3:]  # VOC's lists.
            if path.suffix.lower() in (*SUFFIXES, *SPREADSHEETS) and not is_part_of_set:
                file, start = LabelFile(path, is_inside=is_inside), _start_of(path)
                holds_answers = OWN_OUTPUT.match(start) or "submission" in words_of(path.stem)
                if not holds_answers and self._is_label_file(file, start):
                    yield file

    def _is_label_file(self, file: LabelFile, start: str) -> bool:
        """One that is called labels counts even if it gives none, and so does a damaged one."""
        mentions_images = not self._names.isdisjoint(SEPARATORS.split(folded(start)))
        if not (file.is_inside or mentions_images or file.has_usual_name):
            return False  # The folder above may hold anything, and much of it.
        names_classes = _names_classes(file.path)
        words = set(words_of(file.path.stem)) - SPLITS.keys()
        is_called_labels = file.is_inside and bool(words) and words <= LABEL_WORDS
        is_likely = file.has_usual_name or file.path.suffix.lower() in SPREADSHEETS
        doubts = self.doubts if file.is_inside and is_likely and not names_classes else []
        try:
            labels = file.labels = self._read(file.path)
        except LabelFileError as error:
            file.error = error
            doubts.append(str(error))
            is_damaged = mentions_images and not isinstance(error.__cause__, NoLabelsError)
            return (is_called_labels and not names_classes) or (file.is_inside and is_damaged)
        doubts.append(f"{file.path} labels none of the images. Check the names in it.")
        if names_classes:  # Its line "0 cat" could pass for the label of 0.png.
            return len(labels.dataset.examples) == len(self._images)
        return is_called_labels or self._labels_the_images(labels, file.is_inside)

    def _labels_the_images(self, labels: Labels, is_inside: bool) -> bool:
        """A note may mention an image, and a file outside may mean other images of these names."""
        dataset, names = labels.dataset, {row.file for row in labels.listing.rows}
        images = [path_of(example.image) for example in dataset.examples]
        found = {absolute(each) for each in (*images, *(p.image for p in dataset.problems)) if each}
        if not is_inside:
            return 2 * len(found & self._images) >= len(self._images) > 0
        is_meant = labels.listing.is_explicit or 2 * len(labels.listed) > len(names)
        return is_meant and not found.isdisjoint(self._images)

    def _read(self, file: Path) -> Labels:
        """Of several columns that could be the label, take one that the folders confirm."""
        source = Source(file, Locator(file, self._catalogue, self._request.fence))
        try:
            return read_labels(source, self._request)
        except LabelFileError as error:
            if self._filing.has_classes and isinstance(error.__cause__, RivalsError):
                for column in error.__cause__.rivals:
                    with suppress(LabelFileError):
                        labels = read_labels(source, self._request._replace(label_column=column))
                        if self._filing.agrees_with(labels.dataset.examples, wholly=False):
                            return labels
            raise


def _names_classes(file: Path) -> bool:
    with suppress(FewvitError):
        return class_names.read(file) is not None
    return False


def _files_beside(root: Path, fence: Path | None) -> list[Path]:
    """Look in the folder above, and in the next if they are named like images/train."""
    above, name = [parent_of(root)], absolute(root).name
    if is_container(name) or is_container(absolute(above[0]).name):
        above.append(parent_of(above[0]))
    entries = (each for folder in above for each in _entries(folder, fence))
    apart = [folder for folder in entries if folder.name.lower() in LABEL_FOLDERS]
    places = [*above, *apart, *(folder / name for folder in apart)]
    others = (place for place in places if absolute(place) != absolute(root))
    return [file for place in others for file in _entries(place, fence) if file.suffix]


def _entries(folder: Path, fence: Path | None) -> list[Path]:
    with suppress(OSError):
        if is_within(folder, fence):
            return sorted(each for each in folder.iterdir() if not each.name.startswith((".", "~")))
    return []


def _start_of(file: Path) -> str:
    """Enough to see what it is about, in any encoding."""
    with suppress(OSError), open_ordinary(file) as stream:
        return stream.read(START_BYTES).replace(b"\0", b"").decode("utf-8-sig", errors="ignore")
    return ""
