"""Label Studio's JSON export, of choices or shapes. Choices in JSON-MIN are plain records."""

from collections.abc import Iterator
from typing import Any

from fewvit.datasets.formats.boxes import FRACTIONS, Region, Style, numbers_of, region_of, turn_of
from fewvit.datasets.formats.columns import image_columns, is_image_name, named_column, only_label
from fewvit.datasets.formats.source import Listing, Row, Source, attempt, text_of

SHAPES = ("rectanglelabels", "polygonlabels", "ellipselabels")
KINDS = (*SHAPES, "labels", "choices", "taxonomy", "text")

Task = dict[str, Any]
Mark = dict[str, Any]  # What someone chose or drew.


def read(source: Source, label_column: str | None) -> Listing | None:
    tasks = source.document
    if not (isinstance(tasks, list) and any(map(_is_task, tasks))):
        return None
    marks = [list(_marks(task)) for task in tasks]
    fields = list(dict.fromkeys(field for own in marks for field, _ in own))
    field = named_column(fields, label_column) if label_column else only_label(fields, fields)
    rows = []
    for number, (task, own) in enumerate(zip(tasks, marks, strict=True), 1):
        where = f"task {number}"
        file = _image_of(task.get("data", task), where)
        labelled = [attempt(where, file, _row, mark) for name, mark in own if name == field]
        rows += labelled or [Row(where, file)]
    return Listing(f"Label Studio's export, labelled by {field!r}", rows, field)


def _is_task(task: Any) -> bool:
    if not isinstance(task, dict):
        return False
    is_full = isinstance(task.get("data"), dict) and "annotations" in task
    return is_full or any(map(_are_shapes, task.values()))


def _are_shapes(value: Any) -> bool:
    return isinstance(value, list) and any(
        isinstance(mark, dict) and not mark.keys().isdisjoint(SHAPES) for mark in value
    )


def _marks(task: Task) -> Iterator[tuple[str, Mark]]:
    """Yield each mark with the name of its field. A bare shape comes again with its `labels`."""
    for field, value in task.items():
        if _are_shapes(value):
            yield from ((field, mark) for mark in value)
    for annotation in task.get("annotations", []):
        for result in [] if annotation.get("was_cancelled") else annotation["result"]:
            if "value" in result and result.get("type") not in ("rectangle", "polygon", "ellipse"):
                yield result.get("from_name", "label"), result["value"]


def _image_of(data: dict[str, Any], where: str) -> str:
    keys = [key for key in data if is_image_name(data[key])] or image_columns(list(data))
    if len(keys := image_columns(keys) or keys) != 1:
        raise ValueError(f"{where} must name one image, and names {len(keys)}.")
    return text_of(data[keys[0]], where)


def _row(where: str, file: str, mark: Mark) -> Row:
    if (kind := next((kind for kind in KINDS if kind in mark), None)) is None:
        raise ValueError("fewvit reads only choices, rectangles, ellipses and polygons.")
    chosen = ["/".join(path) for path in mark[kind]] if kind == "taxonomy" else mark[kind]
    return Row(where, file, text_of(chosen, where), region=_region(mark))


def _region(mark: Mark) -> Region | None:
    """A rectangle turns about the corner at x and y, and an ellipse about its centre there."""

    def fractions(values: list[Any]) -> list[float]:
        return [percent / 100 for percent in numbers_of(values, None)]

    turn = turn_of(mark.get("rotation"))
    if "points" in mark:
        points = fractions([value for point in mark["points"] for value in point])
        return region_of(points, Style.CORNERS, FRACTIONS)
    if "radiusX" in mark:
        x, y, a, b = fractions([mark[key] for key in ("x", "y", "radiusX", "radiusY")])
        return Region(x - a, y - b, x + a, y + b, FRACTIONS, turn, is_round=True)
    if "x" in mark:
        x, y, width, height = fractions([mark[key] for key in ("x", "y", "width", "height")])
        return Region(x, y, x + width, y + height, FRACTIONS, turn, turns_about_corner=True)
    return None
