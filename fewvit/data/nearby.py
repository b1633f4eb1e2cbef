"""The files in and beside a folder that may hold the labels of its images."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fewvit.data.example import Dataset, box_of, path_of
from fewvit.data.folders import names_classes
from fewvit.data.layouts.columns import RivalsError, is_image_name, key_of
from fewvit.data.layouts.finder import Finder, absolute, parent_of
from fewvit.data.layouts.reading import LabelFileError, Labels, read_labels
from fewvit.data.layouts.source import SUFFIXES, NoLabelsError, OtherShapeError, Source
from fewvit.data.splits import LABEL_FOLDERS, SPLITS, is_container, words_of
from fewvit.data.tree import Tree
from fewvit.errors import plural
from fewvit.system.files import open_ordinary

LABEL_WORDS = {"label", "labels", "annotation", "annotations", "metadata", "classes", "instances"}
LABEL_WORDS |= {"gt", "groundtruth", "truth", "gallery", *SPLITS}
UNREAD_SUFFIXES = (".xlsx", ".xls", ".ods", ".parquet", ".xml", ".mat")
YAML_SUFFIXES = (".yaml", ".yml")
SIDECAR_SUFFIXES = (".txt", ".xml", ".json")  # As YOLO, Pascal VOC and LabelMe write them.
START_BYTES = 2**18
# What `predict` and `index list` write. It holds answers, which must not pass for labels.
OWN_OUTPUT = re.compile(
    r'"path","label","confidence","unknown"'
    r'|\{"path": .*"(confidence|error)": '
    r'|\{"id": \d+, "label": .*"path": .*"group": '
)
SEPARATORS = re.compile(r"""[\s,;|"'/\\<>]+""")


@dataclass
class Candidate:
    path: Path
    is_inside: bool
    is_sure: bool  # Its name or its columns say that it holds labels.
    labels: Labels | None = None
    error: str = ""  # Why it has none.
    agrees: bool = False  # With the class folders.
    is_last_resort: bool = False  # It matters only if nothing else gives the labels.


class Survey:
    """It judges files by the images of one tree, which `folders` has read as class folders."""

    def __init__(self, tree: Tree, folders: Dataset, label_column: str | None) -> None:
        self._tree, self._images, self._column = tree, tree.images, label_column
        self._has_classes = names_classes(folders)
        self._filed = {absolute(example.image): example.label for example in folders.examples}
        self._stems = {image.stem for image in self._images}

    def candidates(self, beside: bool) -> Iterator[Candidate]:
        files = dict.fromkeys((file for f in self._tree.folders for file in f.others), True)
        files |= {file: False for file in self._files_beside() if beside}
        sidecars = [file for file in files if self._is_sidecar(file)]
        if sidecars := [file for file in sidecars if files[file] or not self._has_classes]:
            yield from self._of_sidecars(sidecars)
        for file, is_inside in files.items():
            if not self._is_sidecar(file) and (candidate := self._judge(file, is_inside)):
                yield candidate

    def _of_sidecars(self, files: list[Path]) -> Iterator[Candidate]:
        if 2 * len(files) >= len(self._stems):
            error = (
                f"{files[0]} is one of {plural(len(files), 'file')} named after the images, which "
                "fewvit does not read. If they hold labels, export those as COCO or CSV."
            )
            yield Candidate(
                files[0], is_inside=True, is_sure=False, error=error, is_last_resort=True
            )

    def _files_beside(self) -> list[Path]:
        """Look in the folder above, and in the next if they are named like images/train."""
        root = self._tree.root
        above = [parent_of(root)]
        if is_container(absolute(root).name) or is_container(absolute(above[0]).name):
            above.append(parent_of(above[0]))
        apart = [folder / name for folder in above for name in sorted(LABEL_FOLDERS)]
        places = [*above, *apart, *(folder / absolute(root).name for folder in apart)]
        files: list[Path] = []
        for place in places:
            if absolute(place) != absolute(root):
                with suppress(OSError):
                    files += sorted(f for f in place.iterdir() if f.name[0] != ".")
        return files

    def _is_sidecar(self, file: Path) -> bool:
        is_paired = file.stem in self._stems or is_image_name(file.stem)
        return is_paired and file.suffix.lower() in SIDECAR_SUFFIXES and not is_named_so(file)

    def _judge(self, file: Path, is_inside: bool) -> Candidate | None:
        suffix, is_named = file.suffix.lower(), is_named_so(file)
        advice = f"{file} may hold labels, but fewvit does not read {suffix}. Save it as CSV."
        unread = Candidate(file, is_inside, is_named, error=advice)
        if suffix in UNREAD_SUFFIXES and sum([is_named, is_inside, not self._has_classes]) > 1:
            return unread
        is_dummy = "submission" in words_of(file.stem)  # A competition's sample of answers.
        if is_dummy or suffix not in (*SUFFIXES, *YAML_SUFFIXES):
            return None
        words = set(SEPARATORS.split(start := _start_of(file)))
        if suffix in YAML_SUFFIXES:
            return (
                unread
                if any(map(is_image_name, words))
                and self._are_mentioned(words, is_named and is_inside)
                else None
            )
        if OWN_OUTPUT.match(start) or not (is_inside or is_named or any(map(is_image_name, words))):
            return None
        candidate = Candidate(file, is_inside, is_sure=is_named)
        try:
            labels = self._read(Source(file, Finder(file, self._images)))
        except LabelFileError as error:
            return self._with_error(
                candidate, error, self._are_mentioned(words, is_named and is_inside)
            )
        return self._with_labels(candidate, labels)

    def _with_error(
        self, candidate: Candidate, error: LabelFileError, mentions_images: bool
    ) -> Candidate | None:
        cause = error.__cause__
        # Beside class folders, a file must show that it is about the images, if it can be opened.
        needs_no_proof = not self._has_classes or isinstance(cause, OSError)
        if not (mentions_images or (candidate.is_sure and candidate.is_inside and needs_no_proof)):
            return None
        candidate = replace(candidate, error=str(error))
        if isinstance(cause, RivalsError) and cause.are_named:
            return replace(candidate, is_sure=True)
        is_unknown_layout = mentions_images and isinstance(cause, OtherShapeError)
        if is_unknown_layout or not isinstance(cause, NoLabelsError):
            return candidate
        if candidate.is_inside and not self._has_classes and self._may_be_labels(candidate):
            return replace(candidate, is_last_resort=True)
        return None  # Such as a list of sources, beside class folders.

    def _may_be_labels(self, candidate: Candidate) -> bool:
        """A text file with an ordinary name may be notes on the photos."""
        return candidate.is_sure or candidate.path.suffix.lower() != ".txt"

    def _with_labels(self, candidate: Candidate, labels: Labels) -> Candidate | None:
        """A file that names under half of the images counts only if it is plainly about them."""
        if self._has_classes and self._is_other_table(labels):
            return None
        is_near = candidate.is_inside or candidate.is_sure or not self._has_classes
        candidate = replace(candidate, is_sure=candidate.is_sure or labels.listing.is_explicit)
        covered = len(self._filed_as(labels))
        if covered:
            is_about_them = is_near and self._may_be_labels(candidate)
        else:  # Its paths may be wrong.
            is_about_them = candidate.is_sure and candidate.is_inside and not labels.examples
        if 2 * covered < len(self._filed) and not is_about_them:
            return None
        agrees = self._names_folders(labels, candidate.is_inside) or self._numbers_folders(labels)
        is_sure = candidate.is_sure and covered > 0
        return replace(candidate, is_sure=is_sure, labels=labels, agrees=agrees)

    def _is_other_table(self, labels: Labels) -> bool:
        """Whether it lists splits, checksums, ids, or the names of numbered classes."""
        rows = labels.listing.rows
        if all(row.label.strip().lower() in SPLITS for row in rows):
            return True
        are_unique = len({row.label for row in rows}) == len(rows)
        if not any(is_image_name(row.file) for row in rows):
            return not labels.examples or (are_unique and len(rows) < len(self._filed))
        return (
            are_unique and (labels.listing.column or "").isdigit() and not is_named_so(labels.path)
        )

    def _read(self, source: Source) -> Labels:
        """Of several columns that could be the label, take one that the folders confirm."""
        try:
            return read_labels(source, self._column)
        except LabelFileError as error:
            if self._has_classes and isinstance(error.__cause__, RivalsError):
                for column in error.__cause__.rivals:
                    with suppress(LabelFileError):
                        if self._names_folders(labels := read_labels(source, column), wholly=False):
                            return labels
            raise

    def _filed_as(self, labels: Labels) -> dict[Path, tuple[str, str]]:
        """Return the label and the folder's class of each image that both have."""
        images = ((absolute(Path(path_of(e.image) or "")), e.label) for e in labels.examples)
        return {
            image: (label, self._filed[image]) for image, label in images if image in self._filed
        }

    def _pairs(self, labels: Labels) -> set[tuple[str, str]]:
        """Boxes are other photos than the folders hold, so they pair with none."""
        has_boxes = any(box_of(example.image) for example in labels.examples)
        return set() if has_boxes else set(self._filed_as(labels).values())

    def _names_folders(self, labels: Labels, wholly: bool) -> bool:
        """Unless `wholly`, the label apple names the folder fruit/apple too."""
        pairs = [
            (key_of(label), key_of(folder), key_of(folder.rpartition("/")[2]))
            for label, folder in self._pairs(labels)
        ]
        return bool(pairs) and all(
            label == whole or (label == last and not wholly) for label, whole, last in pairs
        )

    def _numbers_folders(self, labels: Labels) -> bool:
        pairs = self._pairs(labels)
        numbers, folders = {label for label, _ in pairs}, {folder for _, folder in pairs}
        is_one_to_one = len(numbers) == len(folders) == len(pairs) > 0
        may_be_codes = self._has_classes and not self._column and all(map(str.isdigit, numbers))
        return is_one_to_one and may_be_codes

    def _are_mentioned(self, words: set[str], is_likely: bool) -> bool:
        """Whether a file's first words name many of the images, or any if it `is_likely` to."""
        if is_likely and any(image.name in words for image in self._images):
            return True
        count = sum(not words.isdisjoint(_last_words(image)) for image in self._images)
        return count > 0 and 2 * count >= min(len(self._images), 100)


def _last_words(image: Path) -> set[str]:
    """Return how the image's name would end in a file, with or without its extension."""
    spellings = (image.name, image.stem, json.dumps(image.name)[1:-1])
    return {SEPARATORS.split(spelling)[-1] for spelling in spellings}


def is_named_so(file: Path) -> bool:
    return not LABEL_WORDS.isdisjoint(words_of(file.stem))


def _start_of(file: Path) -> str:
    """Enough to see what it is about, in any encoding."""
    with suppress(OSError), open_ordinary(file) as stream:
        return stream.read(START_BYTES).replace(b"\0", b"").decode("utf-8-sig", errors="ignore")
    return ""
