"""A label file -> its rows, by the reader of its format."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fewvit.datasets.folder_names import SPLITS
from fewvit.datasets.formats import (
    class_names,
    coco,
    cvat,
    delimited,
    fiftyone,
    label_studio,
    labelme,
    records,
    voc,
    workbook,
)
from fewvit.datasets.formats.matching import Labels, matched
from fewvit.datasets.formats.source import (
    MALFORMED,
    Listing,
    NoLabelsError,
    Request,
    Source,
    explained,
    without_tags,
)
from fewvit.errors import FewvitError

# A reader returns None for another layout, and raises ValueError for a fault in its own.
TOOLS = (coco.read, cvat.read, voc.read, labelme.read, fiftyone.read, label_studio.read)
TABLES = (delimited.read, workbook.read, records.read)


class LabelFileError(FewvitError):
    """Its `__cause__` is the reader's own error."""


def read_labels(source: Source, request: Request) -> Labels:
    with explaining(source.path):
        found = _listing_of(source, request.label_column)
        if request.label_column and not found.column:
            raise ValueError(f"it holds {found.layout}, so --label-column has nothing to choose.")
        found.rows = [row._replace(where=f"{source.path}, {row.where}") for row in found.rows]
        return matched(source.path, found, source.locator, request)


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    start = f"Cannot read the label file {path}:"
    try:
        yield
    except (*MALFORMED, OSError) as error:
        raise LabelFileError(f"{start} {explained(error)}") from error
    except FewvitError as error:  # About its splits, or the names of its classes.
        raise LabelFileError(str(error)) from error
    except MemoryError:
        raise LabelFileError(f"{start} it does not fit in memory. Split it.") from None


def _listing_of(source: Source, label_column: str | None) -> Listing:
    if found := next(filter(None, (read(source, label_column) for read in TOOLS)), None):
        found.rows = without_tags(found.rows)
        return found
    if found := next(filter(None, (read(source, label_column) for read in TABLES)), None):
        labels = {(row.label or "").strip().lower() for row in found.rows}
        if len(labels) > 1 and labels <= SPLITS.keys() and not label_column:
            raise NoLabelsError("it puts the images into splits, and not into classes.")
        found.rows, names = class_names.for_list(source.path, found.rows)
        found.layout += f", with the names in {names.name}" if names else ""
        return found
    raise ValueError(
        "it is in no format that fewvit reads. Export it as COCO or CSV, or save it as .xlsx."
    )
