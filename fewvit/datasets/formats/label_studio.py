"""Label Studio's JSON export, of choices or rectangles. Choices in JSON-MIN are plain records."""

from collections.abc import Iterator
from typing import Any

from fewvit.datasets.formats.boxes import FRACTIONS, Style, numbers_of, region_of
from fewvit.datasets.formats.columns import image_columns, is_image_name, named_column, only_label
from fewvit.datasets.formats.source import Listing, Row, Source, left_out, text_of

KINDS = ("choices", "rectanglelabels", "taxonomy", "text")

Task = dict[str, Any]
Mark = dict[str, Any]  # What someone chose or drew.


def read(source: Source, label_column: str | None) -> Listing | None:
    tasks = source.document
    if not (isinstance(tasks, list) and any(map(_is_task, tasks))):
        return None
    marks = [list(_marks(task)) for task in tasks]
    fields = list(dict.fromkeys(field for own in marks for field, _ in own))
    field = named_column(fields, label_column) if label_column else only_label(fields, fields)
    rows, bare = [], []
    for number, (task, own) in enumerate(zip(tasks, marks, strict=True), 1):
        where = f"task {number}"
        file = _image_of(task.get("data", task), where)
        rows += [_row(where, file, mark) for name, mark in own if name == field]
        bare += [] if field in dict(own) else [file]
    cut = ", cut to its boxes" if any(row.region for row in rows) else ""
    layout = f"Label Studio's export, labelled by {field!r}{cut}"
    return Listing(layout, rows, field, remarks=left_out(bare, "image", "with no label"))


def _is_task(task: Any) -> bool:
    if not isinstance(task, dict):
        return False
    is_full = isinstance(task.get("data"), dict) and "annotations" in task
    return is_full or any(map(_are_rectangles, task.values()))


def _are_rectangles(value: Any) -> bool:
    return isinstance(value, list) and any(
        isinstance(mark, dict) and "rectanglelabels" in mark for mark in value
    )


def _marks(task: Task) -> Iterator[tuple[str, Mark]]:
    """Yield each mark with the name of its field."""
    for field, value in task.items():
        if _are_rectangles(value):
            yield from ((field, mark) for mark in value)
    for annotation in task.get("annotations", []):
        for result in [] if annotation.get("was_cancelled") else annotation["result"]:
            if "value" in result:
                yield result.get("from_name", "label"), result["value"]


def _image_of(data: dict[str, Any], where: str) -> str:
    keys = [key for key in data if is_image_name(data[key])] or image_columns(list(data))
    if len(keys := image_columns(keys) or keys) != 1:
        raise ValueError(f"{where} must name one image, and names {len(keys)}.")
    return text_of(data[keys[0]], where)


def _row(where: str, file: str, mark: Mark) -> Row:
    kind = next((kind for kind in KINDS if kind in mark), None)
    if kind is None or float(mark.get("rotation", 0)):
        return Row(where, file, "", problem="fewvit reads only choices and upright rectangles.")
    chosen = ["/".join(path) for path in mark[kind]] if kind == "taxonomy" else mark[kind]
    label = text_of(chosen, where)
    if kind != "rectanglelabels":
        return Row(where, file, label)
    percent = numbers_of([mark[key] for key in ("x", "y", "width", "height")], where)
    region = region_of([number / 100 for number in percent], Style.CORNER_AND_SIZE, FRACTIONS)
    return Row(where, file, label, region=region)
