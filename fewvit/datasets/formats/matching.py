"""The rows of label files -> examples, and a problem for each row that makes none."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from fewvit.datasets.examples import Dataset, Example, clean_label, merged_spellings
from fewvit.datasets.formats.locator import Locator
from fewvit.datasets.formats.source import Listing, Request, Row
from fewvit.datasets.paths import absolute
from fewvit.datasets.problems import UNREADABLE, Cause, Grade, Problem
from fewvit.errors import FewvitError, listing
from fewvit.images.decoding import UnreadableError, upright_size
from fewvit.images.sources import Crop, box_of

PACKED = re.compile(r'\[?\{"|(\d+,){4}\d+( |$)')  # Label Studio's CSV, and Keras's lists of boxes.
NO_LABEL = re.compile(r"(?i)#N/A|#[A-Z/0]+[!?]|unlabell?ed")
# 4006381333931 as a spreadsheet shows it, or saves it a second time.
ROUNDED = re.compile(r"\d([.,]\d+)?[eE]\+(0[7-9]|[1-9]\d)|(?=\d{12})[1-9]\d{5}0{6,}")
DATE = re.compile(r"\d{4}-\d\d-\d\d 00:00:00")  # What a workbook makes of 3-4 or MARCH1.
ROBOFLOW_COPY = re.compile(r"\.rf\.[0-9a-zA-Z]{20,}\.\w+\Z")  # It ends each variant of one photo.

AS_TEXT = "Enter the labels again, in a column that is formatted as text"
MISSING = Cause(
    "image", "that cannot be found", "Put each back, or remove its label", Grade.BAD_LABEL
)
AMBIGUOUS = Cause("name", "of two different files", "Give the full path", Grade.BAD_LABEL)
BAD_ROW = Cause("label", "that cannot be used", "Correct or remove each", Grade.BAD_LABEL)
TWO_LABELS = Cause("image", "with two labels or groups", "Keep one of each", Grade.BAD_LABEL)
ROUNDED_CODE = Cause("code", "that a spreadsheet has rounded", AS_TEXT, Grade.BAD_LABEL)
DATED = Cause("label", "that a spreadsheet has made a date", AS_TEXT, Grade.BAD_LABEL)
UNLABELLED = Cause("image", "with no label or object", "", Grade.REMARK)
NO_AREA = Cause("point or box", "with no area", "", Grade.REMARK)
DOUBTFUL = Cause("class", "whose name may be a slip", "", Grade.REMARK, "Keeping")


@dataclass
class Labels:
    """A label file, or a set of them, as far as its rows could be matched with images."""

    path: Path
    listing: Listing
    dataset: Dataset
    listed: set[Path]  # Every image that it mentions, in any split, as an absolute path.


class RowError(Exception):
    def __init__(self, cause: Cause, name: str, detail: str = "") -> None:
        self.problem = Problem(cause, name, detail)


def matched(path: Path, found: Listing, locator: Locator, request: Request) -> Labels:
    names = {row.file for row in found.rows if row.file and isinstance(row.file, str)}
    files = locator.find_all(names)
    rows, layout = _of_one_split(path, found, request)
    matcher = _Matcher(files)
    for row in rows:
        matcher.add(row)
    examples = _grouped_by_scene(sorted(matcher.examples(), key=_order), path.parent)
    has_boxes = any(isinstance(example.image, Crop) for example in examples)
    problems = [*found.problems, *matcher.problems, *_doubts(examples, rows)]
    dataset = Dataset(
        examples, layout, problems, matcher.unlabelled if has_boxes else [], matcher.crowds
    )
    listed = {row.file for row in found.rows if isinstance(row.file, Path)}.union(*files.values())
    return Labels(path, found, dataset, set(map(absolute, listed)))


def _of_one_split(path: Path, found: Listing, request: Request) -> tuple[list[Row], str]:
    """Training and test images are never read together. A row of no split is for training."""
    splits = {row.split or "train" for row in found.rows}
    if len(splits) < 2:
        return found.rows, found.layout
    if not (split := next((each for each in request.splits if each in splits), None)):
        raise FewvitError(
            f"{path} has the splits {listing(sorted(splits))}, and this needs "
            f"{listing(request.splits, separator=' or ')}. Give the part that you mean as DATA."
        )
    rows = [row for row in found.rows if (row.split or "train") == split]
    others = listing(sorted(splits - {split}))
    return rows, f"{found.layout}, taking the split {split} and not {others}"


class _Matcher:
    def __init__(self, files: dict[str, list[Path]]) -> None:
        self._files, self._first_named = files, dict[str, str]()
        self._size_of, self._real = cache(upright_size), cache(os.path.realpath)
        self._kept: dict[tuple[str, str], tuple[Row, Example]] = {}  # By image and box.
        self._labels: dict[str, str] = {}  # By how each is written.
        self._conflicts: set[tuple[str, str]] = set()
        self.problems: list[Problem] = []
        self.unlabelled: list[Path] = []
        self.crowds: list[Example] = []

    def examples(self) -> list[Example]:
        return [example for key, (_, example) in self._kept.items() if key not in self._conflicts]

    def add(self, row: Row) -> None:
        file = None
        try:
            file = self._file_of(row)
            self._keep(row, file, self._example(row, file))
        except RowError as error:
            self.problems.append(error.problem._replace(image=file))
        except UnreadableError as error:
            self.problems.append(Problem(UNREADABLE, str(file), str(error), file))
        except (FewvitError, ValueError) as error:
            self.problems.append(Problem(BAD_ROW, row.where, str(error), file))

    def _file_of(self, row: Row) -> Path:
        if isinstance(row.file, Path):
            return row.file
        if not row.file or re.search(r"[\r\n]", row.file):
            raise ValueError(row.problem or "its file name is empty, or has an open quote.")
        if not (matches := self._files[row.file]):
            first = self._first_named.setdefault(row.file, row.where)
            raise RowError(MISSING, row.file.lstrip("/")[:200], f"missing, but named in {first}")
        if len(matches) > 1:
            raise RowError(AMBIGUOUS, row.file, f"it could be {listing(matches, 3, ' or ')}")
        return matches[0]

    def _example(self, row: Row, file: Path) -> Example:
        if row.remark:
            with suppress(ValueError, FewvitError):  # A fault in a row that is passed over is none.
                if row.region and (box := row.region.in_pixels(*self._size_of(file))):
                    self.crowds.append(Example(Crop(file, box), clean_label(row.label)))
            raise RowError(row.remark, row.where)
        if row.problem:
            raise ValueError(row.problem)
        if row.label is None:
            self.unlabelled.append(file)
            raise RowError(UNLABELLED, str(file))
        if not (label := self._labels.get(row.label)):
            label = self._labels[row.label] = _label_of(row, row.label)
        if not row.region:
            return Example(file, label, row.group or None)
        if not (box := row.region.in_pixels(*self._size_of(file))):
            raise RowError(NO_AREA, row.where)
        return Example(Crop(file, box), label, row.group or None)

    def _keep(self, row: Row, file: Path, example: Example) -> None:
        key = self._real(file), box_of(example.image)
        first, earlier = self._kept.setdefault(key, (row, example))
        for here, there in ((example.label, earlier.label), (example.group, earlier.group)):
            if here != there:
                self._conflicts.add(key)
                detail = f"{file.name} has {here!r} here, and {there!r} in {first.where}"
                raise RowError(TWO_LABELS, row.where, detail)


def _label_of(row: Row, written: str) -> str:
    label = clean_label(written)
    if re.search(r"[\r\n]", label):
        raise ValueError("its label spans lines. Close its quote.")
    if PACKED.match(label):
        raise ValueError("its label holds boxes or several choices. Export it as JSON or COCO.")
    if NO_LABEL.fullmatch(label):
        raise ValueError(f"{label!r} means that it has no label.")
    for pattern, cause in ((ROUNDED, ROUNDED_CODE), (DATE, DATED)):
        if pattern.fullmatch(label):
            raise RowError(cause, row.where, label)
    return label


def _grouped_by_scene(examples: list[Example], folder: Path) -> list[Example]:
    """The boxes of a scene are one group, which takes in any group that one of them has."""
    files = {example.image.file for example in examples if isinstance(example.image, Crop)}
    if not files:
        return examples
    from scipy.cluster.hierarchy import DisjointSet

    top = os.path.commonpath([absolute(folder), *map(absolute, files)])
    scenes = {f: ROBOFLOW_COPY.sub("", absolute(f).relative_to(top).as_posix()) for f in files}
    keys = [scenes[e.image.file] if isinstance(e.image, Crop) else e.group for e in examples]
    given = {example.group for example in examples if example.group}
    joined = DisjointSet([*given, *scenes.values()])
    for example, key in zip(examples, keys, strict=True):
        if example.group:
            joined.merge(example.group, key)
    names: dict[str | None, str] = {}
    for members in joined.subsets():
        names |= dict.fromkeys(members, min(members & given or members))
    return [replace(e, group=names.get(key)) for e, key in zip(examples, keys, strict=True)]


def group_across_data(example: Example) -> str | Path | None:
    """A scene's own group is named by a relative path, which other data may repeat."""
    if isinstance(example.image, Crop):
        scene = ROBOFLOW_COPY.sub("", absolute(example.image.file).as_posix())
        if not example.group or scene.endswith(f"/{example.group}"):
            return Path(scene)
    return example.group


def _order(example: Example) -> tuple[str, tuple[str, ...], tuple[int, ...]]:
    file, box = example.image if isinstance(example.image, Crop) else (example.image, ())
    return example.label, file.parts, box


def _doubts(examples: list[Example], rows: list[Row]) -> Iterator[Problem]:
    labels = {example.label for example in examples}
    written = {row.label for row in rows if row.label}
    yield from merged_spellings(each for each in written if _cleans_to(each, labels))
    for label in sorted(labels):
        if label.lower() in ("nan", "null"):
            yield Problem(DOUBTFUL, repr(label), "if it means no label, remove those rows")
        if (number := re.fullmatch(r"(-?\d+)\.0+", label)) and number[1] in labels:
            yield Problem(DOUBTFUL, repr(label), f"it is another class than {number[1]!r}")


def _cleans_to(written: str, labels: set[str]) -> bool:
    try:
        return clean_label(written) in labels
    except FewvitError:
        return False
