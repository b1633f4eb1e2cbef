"""FiftyOne's labels.json, for classification or detection. Its images lie in data/."""

from typing import Any

from fewvit.datasets.formats.boxes import FRACTIONS, Style, numbers_of, region_of
from fewvit.datasets.formats.source import Listing, Row, Source, WholeNumber, left_out, text_of


def read(source: Source, label_column: str | None) -> Listing | None:
    document = source.document
    if not (isinstance(document, dict) and isinstance(document.get("labels"), dict)):
        return None
    classes = {str(number): name for number, name in enumerate(document.get("classes") or [])}
    rows = [
        _row(f"entry {name!r}", name, mark, classes)
        for name, marks in document["labels"].items()
        for mark in (marks if isinstance(marks, list) else [marks])
        if mark is not None
    ]
    bare = [name for name, marks in document["labels"].items() if marks in (None, [])]
    cut = ", cut to its boxes" if any(row.region for row in rows) else ""
    return Listing(
        f"FiftyOne's labels{cut}", rows, remarks=left_out(bare, "image", "with no label")
    )


def _row(where: str, name: str, mark: Any, classes: dict[str, Any]) -> Row:
    """A mark is a label, its number among the classes, or an object that holds one."""
    record = mark if isinstance(mark, dict) else {"label": mark}
    label, region = text_of(record["label"], where), None
    if box := record.get("bounding_box"):
        region = region_of(numbers_of(box, where), Style.CORNER_AND_SIZE, FRACTIONS)
    if classes and isinstance(record["label"], WholeNumber):
        if label not in classes:
            return Row(where, name, label, problem=f"{label} is not the number of a class.")
        label = text_of(classes[label], where)
    return Row(where, name, label, region=region)
