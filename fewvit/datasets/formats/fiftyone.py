"""FiftyOne's labels.json, for classification or detection. Its images lie in data/."""

from typing import Any

from fewvit.datasets.formats.boxes import FRACTIONS, Style, numbers_of, region_of, rotation_in
from fewvit.datasets.formats.source import Listing, Row, Source, WholeNumber, attempt, text_of


def read(source: Source, label_column: str | None) -> Listing | None:
    document = source.document
    if not (isinstance(document, dict) and isinstance(document.get("labels"), dict)):
        return None
    classes = {str(number): name for number, name in enumerate(document.get("classes") or [])}
    rows = [
        attempt(f"entry {name!r}", name, _row, mark, classes)
        for name, marks in document["labels"].items()
        for mark in (marks or [None] if isinstance(marks, list) else [marks])
    ]
    return Listing("FiftyOne's labels", rows)


def _row(where: str, name: str, mark: Any, classes: dict[str, Any]) -> Row:
    """A mark is a label, its number among the classes, or an object that holds one."""
    if mark is None:
        return Row(where, name)
    record = mark if isinstance(mark, dict) else {"label": mark}
    label, region = text_of(record["label"], where), None
    if box := record.get("bounding_box"):
        region = region_of(numbers_of(box), Style.CORNER_AND_SIZE, FRACTIONS, rotation_in(record))
    if classes and isinstance(record["label"], WholeNumber):
        if label not in classes:
            raise ValueError(f"{label} is not the number of a class.")
        label = text_of(classes[label], where)
    return Row(where, name, label, region=region)
