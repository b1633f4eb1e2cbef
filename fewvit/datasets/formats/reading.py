"""A label file -> examples, with every problem reported at once."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fewvit.datasets.examples import Dataset, Example, clean_label, merged_spellings
from fewvit.datasets.formats import coco, delimited, fiftyone, label_studio, records
from fewvit.datasets.formats.source import Listing, Row, Source
from fewvit.errors import FewvitError, cause_of, listing, plural
from fewvit.images.decoding import UnreadableError, upright_size
from fewvit.images.sources import Crop, box_of

# A reader returns None for another layout, and raises ValueError for a fault in its own.
READERS = (delimited.read, coco.read, fiftyone.read, label_studio.read, records.read)
MOST_PROBLEMS = 1000
PACKED = re.compile(r'\[?\{"|(\d+,){4}\d+( |$)')  # Label Studio's CSV, and Keras's lists of boxes.
PLACEHOLDER = re.compile(r"(?i)#N/A|#[A-Z/0]+[!?]|nan|null|unlabell?ed")


class LabelFileError(FewvitError):
    """Its `__cause__` is the reader's own error."""


@dataclass
class Labels:
    """A label file's rows, as far as they could be matched with images."""

    path: Path
    listing: Listing
    examples: list[Example]
    problems: list[str]
    remarks: list[str]

    def dataset(self) -> Dataset:
        if self.problems:
            count = plural(len(self.problems), "problem")
            count = f"at least {count}" if len(self.problems) >= MOST_PROBLEMS else count
            lines = listing(self.problems, 100, "\n  ")
            raise FewvitError(f"{self.path} has {count} to correct:\n  {lines}")
        remarks = [f"{self.path}: {remark}" for remark in (*self.listing.remarks, *self.remarks)]
        return Dataset(self.examples, self.listing.layout, remarks)


def read_labels(source: Source, label_column: str | None) -> Labels:
    with _explaining(source.path):
        found = next(filter(None, (read(source, label_column) for read in READERS)))
        if label_column and not found.column:
            raise ValueError(f"it holds {found.layout}, so --label-column has nothing to choose.")
        return _matched(source, found)


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    start = f"Cannot read the label file {path}:"
    try:
        yield
    except (ValueError, OSError) as error:
        raise LabelFileError(f"{start} {cause_of(error)}") from error
    except KeyError as error:
        raise LabelFileError(f"{start} an entry lacks the key {error}.") from error
    except (TypeError, AttributeError) as error:
        raise LabelFileError(f"{start} an entry has the wrong type ({error}).") from error
    except MemoryError:
        raise LabelFileError(f"{start} it does not fit in memory. Split it.") from None


def _matched(source: Source, found: Listing) -> Labels:
    files = source.finder.find_all({row.file for row in found.rows if row.file})
    size_of = cache(upright_size)
    kept: dict[tuple[Path, str], tuple[Row, Example]] = {}
    problems: list[str] = []
    for row in found.rows:
        if len(problems) >= MOST_PROBLEMS:
            break
        try:
            file = _only_file(row, files.get(row.file, []), source)
            example = _example(row, file, size_of)
        except (FewvitError, ValueError) as error:
            problems.append(f"{row.where}: {error}")
            continue
        first, earlier = kept.setdefault((file.resolve(), box_of(example.image)), (row, example))
        for column in ("label", "group"):
            if (here := getattr(example, column)) != (there := getattr(earlier, column)):
                problems.append(
                    f"{row.where}: {row.file} has the {column} {here!r}, "
                    f"which conflicts with {there!r} on {first.where}."
                )
    examples = sorted((example for _, example in kept.values()), key=_order)
    remarks = [] if problems else [*_doubts_about_files(files), *_doubts_about_labels(found.rows)]
    return Labels(source.path, found, examples, problems, remarks)


def _only_file(row: Row, matches: list[Path], source: Source) -> Path:
    if row.problem or not row.file:
        raise ValueError(row.problem or "the file name is empty.")
    if re.search(r"[\r\n]", row.file + row.label.strip()):
        raise ValueError("its file name or label spans lines. Close its quote.")
    if PACKED.match(row.label.strip()):
        raise ValueError(
            "its label holds boxes or several choices. Export the data as JSON or COCO."
        )
    if not matches:
        raise ValueError(f"the image {row.file[:200]} is missing.")
    if len(matches) > 1 and not source.finder.is_as_written(row.file):
        raise ValueError(f"{row.file} could be {listing(matches, 3, ' or ')}. Give its full path.")
    return matches[0]


def _example(row: Row, file: Path, size_of: Callable[[Path], tuple[int, int]]) -> Example:
    image: Path | Crop = file
    if row.region:
        with suppress(UnreadableError):  # It is named with the other unreadable images.
            image = Crop(file, row.region.in_pixels(*size_of(file)))
    return Example(image, clean_label(row.label), row.group or None)


def _order(example: Example) -> tuple[str, Path, tuple[int, ...]]:
    image = example.image
    return (example.label, *image) if isinstance(image, Crop) else (example.label, image, ())


def _doubts_about_files(files: dict[str, list[Path]]) -> Iterator[str]:
    if unclear := [f"{p[0]} and not {p[1]}" for _, p in sorted(files.items()) if len(p) > 1]:
        yield (
            f"For {plural(len(unclear), 'name')}, there are two different files. Taking "
            f"{listing(unclear, 3, '; ')}. Give the full path, or rename one."
        )


def _doubts_about_labels(rows: list[Row]) -> Iterator[str]:
    labels = {row.label for row in rows}
    yield from merged_spellings(labels)
    for label in sorted(labels):
        if PLACEHOLDER.fullmatch(label.strip()):
            yield f"Reading {label!r} as a class. If it means no label, remove those rows."
        if (number := re.fullmatch(r"(-?\d+)\.0+", label)) and number[1] in labels:
            yield f"{number[1]!r} and {label!r} are two classes. If they are one, spell them alike."
