"""Reading a folder: by the label file in or beside it, or else by its class folders."""

import json
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import filterfalse
from pathlib import Path

from fewvit.datasets.examples import Dataset
from fewvit.datasets.folders import Filing, read_folders
from fewvit.datasets.formats.columns import RivalsError, is_image_name, key_of
from fewvit.datasets.formats.finder import Catalogue, Finder, parent_of
from fewvit.datasets.formats.reading import LabelFileError, Labels, read_labels
from fewvit.datasets.formats.source import SUFFIXES, NoLabelsError, OtherShapeError, Source
from fewvit.datasets.paths import absolute
from fewvit.datasets.tree import LABEL_FOLDERS, SPLITS, Tree, is_container, split_of, walk, words_of
from fewvit.errors import FewvitError, listing, log, plural
from fewvit.files import open_ordinary
from fewvit.images.sources import path_of

LABEL_FILE = "annotations.json"  # At the top of a folder, it wins over all else.
NO_COLUMN = "none"
USE_FOLDERS = f"To take the classes from the folders instead, add --label-column {NO_COLUMN}."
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
SEPARATORS = re.compile(r"""[\s,;:|"'/\\<>\[\]]+""")


@dataclass
class Candidate:
    path: Path
    is_inside: bool
    is_named: bool  # As label files are.
    has_label_column: bool = False  # One that is named so, or a layout that needs none.
    labels: Labels | None = None
    error: str = ""  # Why it has none.
    agrees: bool = False  # With the class folders.
    is_last_resort: bool = False  # It matters only if nothing else gives the labels.

    @property
    def is_sure(self) -> bool:
        return self.is_named or self.has_label_column

    @property
    def may_be_notes(self) -> bool:
        return not self.is_sure and self.path.suffix.lower() == ".txt"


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


class Survey:
    """It judges files by the images of one tree."""

    def __init__(self, tree: Tree, filing: Filing, label_column: str | None) -> None:
        self._tree, self._column = tree, label_column
        self._filing, self._has_classes = filing, filing.has_classes
        self._stems = {image.stem for image in tree.images}
        self._catalogue = Catalogue(tree.images)

    def candidates(self, beside: bool) -> Iterator[Candidate]:
        inside = [file for folder in self._tree.folders for file in folder.others]
        outside = _files_beside(self._tree.root) if beside else []
        near = inside if self._has_classes else inside + outside
        sidecars = list(filter(self._is_sidecar, near))
        if sidecars and 2 * len(sidecars) >= len(self._stems):
            error = (
                f"{sidecars[0]} is one of {plural(len(sidecars), 'file')} named after the images, "
                "which fewvit does not read. If they hold labels, export those as COCO or CSV."
            )
            yield Candidate(sidecars[0], True, False, error=error, is_last_resort=True)
        for files, is_inside in ((inside, True), (outside, False)):
            for file in filterfalse(self._is_sidecar, files):
                if found := self._judge(Candidate(file, is_inside, _is_named_so(file))):
                    yield found

    def _is_sidecar(self, file: Path) -> bool:
        """Whether it seems to be about one image, as a.txt or a.jpg.metadata.json is."""
        if file.suffix.lower() not in SIDECAR_SUFFIXES or file.stem.lower() in LABEL_WORDS:
            return False
        names = [file.stem, Path(file.stem).stem]
        return file.stem in self._stems or any(map(is_image_name, names))

    def _judge(self, candidate: Candidate) -> Candidate | None:
        """Return None for a file that holds no labels of these images."""
        file, suffix = candidate.path, candidate.path.suffix.lower()
        advice = f"{file} may hold labels, but fewvit does not read {suffix}. Save it as CSV."
        if suffix in UNREAD_SUFFIXES:
            signs = candidate.is_named + candidate.is_inside + (not self._has_classes)
            return replace(candidate, error=advice) if signs > 1 else None
        is_dummy = "submission" in words_of(file.stem)  # A competition's sample of answers.
        if is_dummy or suffix not in (*SUFFIXES, *YAML_SUFFIXES):
            return None
        words = set(SEPARATORS.split(start := _start_of(file)))
        lists_images = any(map(is_image_name, words))
        if suffix in YAML_SUFFIXES:
            counts = lists_images and self._are_mentioned(words, candidate)
            return replace(candidate, error=advice) if counts else None
        is_likely = candidate.is_inside or candidate.is_named or lists_images
        if OWN_OUTPUT.match(start) or not is_likely:
            return None
        try:
            return self._with_labels(candidate, self._read(file))
        except LabelFileError as error:
            return self._with_error(candidate, error, self._are_mentioned(words, candidate))

    def _read(self, file: Path) -> Labels:
        """Of several columns that could be the label, take one that the folders confirm."""
        source = Source(file, Finder(file, self._catalogue))
        try:
            return read_labels(source, self._column)
        except LabelFileError as error:
            if self._has_classes and isinstance(error.__cause__, RivalsError):
                for column in error.__cause__.rivals:
                    with suppress(LabelFileError):
                        labels = read_labels(source, column)
                        if self._filing.is_named_by(labels, wholly=False):
                            return labels
            raise

    def _with_labels(self, candidate: Candidate, labels: Labels) -> Candidate | None:
        filing, coverage = self._filing, self._filing.coverage(labels)
        if self._has_classes and filing.is_other_table(labels, candidate.is_named):
            return None
        candidate = replace(candidate, labels=labels, has_label_column=labels.listing.is_explicit)
        if not coverage:  # Its paths may be wrong, unless they lead to other images.
            counts = candidate.is_sure and candidate.is_inside and not labels.examples
            return replace(candidate, is_last_resort=True) if counts else None
        is_near = candidate.is_inside or candidate.is_named or not self._has_classes
        if coverage < 0.5 and (candidate.may_be_notes or not is_near):
            return None
        is_coding = not self._column and filing.is_numbered_by(labels)
        agrees = is_coding or filing.is_named_by(labels, candidate.is_inside)
        return replace(candidate, agrees=agrees)

    def _with_error(
        self, candidate: Candidate, error: LabelFileError, mentions_images: bool
    ) -> Candidate | None:
        cause, candidate = error.__cause__, replace(candidate, error=str(error))
        # Beside class folders, a file must show that it is about the images, if it can be opened.
        needs_no_proof = not self._has_classes or isinstance(cause, OSError)
        if not (mentions_images or (candidate.is_named and candidate.is_inside and needs_no_proof)):
            return None
        if isinstance(cause, RivalsError):
            return replace(candidate, has_label_column=cause.are_named)
        is_unknown_layout = mentions_images and isinstance(cause, OtherShapeError)
        if is_unknown_layout or not isinstance(cause, NoLabelsError):
            return candidate
        if candidate.is_inside and not self._has_classes and not candidate.may_be_notes:
            return replace(candidate, is_last_resort=True)
        return None  # Such as a list of sources, beside class folders.

    def _are_mentioned(self, words: set[str], candidate: Candidate) -> bool:
        """Whether a file's first words name many of the images. For a likely file, one will do."""
        if candidate.is_named and candidate.is_inside and words & self._names:
            return True
        count = len({image for word in words for image in self._by_last_word.get(word, [])})
        return count > 0 and 2 * count >= min(len(self._catalogue.images), 100)

    @cached_property
    def _names(self) -> set[str]:
        return {image.name for image in self._catalogue.images}

    @cached_property
    def _by_last_word(self) -> dict[str, list[Path]]:
        by_word = defaultdict(list)
        for image in self._catalogue.images:
            for word in _last_words(image):
                by_word[word].append(image)
        return by_word


def _files_beside(root: Path) -> list[Path]:
    """Look in the folder above, and in the next if they are named like images/train."""
    above, name = [parent_of(root)], absolute(root).name
    if is_container(name) or is_container(absolute(above[0]).name):
        above.append(parent_of(above[0]))
    apart = [folder / each for folder in above for each in sorted(LABEL_FOLDERS)]
    files: list[Path] = []
    for place in [*above, *apart, *(folder / name for folder in apart)]:
        if absolute(place) != absolute(root):
            with suppress(OSError):
                files += sorted(file for file in place.iterdir() if file.name[0] != ".")
    return files


def _last_words(image: Path) -> set[str]:
    """Return how the image's name would end in a file, with or without its extension."""
    spellings = (image.name, image.stem, json.dumps(image.name)[1:-1])
    return {SEPARATORS.split(spelling)[-1] for spelling in spellings}


def _is_named_so(file: Path) -> bool:
    return not LABEL_WORDS.isdisjoint(words_of(file.stem))


def _start_of(file: Path) -> str:
    """Enough to see what it is about, in any encoding."""
    with suppress(OSError), open_ordinary(file) as stream:
        return stream.read(START_BYTES).replace(b"\0", b"").decode("utf-8-sig", errors="ignore")
    return ""
