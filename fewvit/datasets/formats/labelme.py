"""LabelMe: one JSON file for each image, with shapes or with flags."""

import math
from collections import defaultdict
from typing import Any

from fewvit.datasets.formats.boxes import Frame, Style, frame_of, numbers_of, region_of
from fewvit.datasets.formats.source import Listing, Row, Source, attempt, text_of

NO_CLASS = ("__ignore__", "_background_")

Shape = dict[str, Any]


def read(source: Source, label_column: str | None = None) -> Listing | None:
    document = source.document
    if not (isinstance(document, dict) and {"shapes", "imagePath"} <= document.keys()):
        return None
    file = text_of(document["imagePath"], "imagePath")
    frame = frame_of(document.get("imageWidth"), document.get("imageHeight"))
    objects = defaultdict(list)  # Shapes with one label and one group_id are parts of one.
    for number, shape in enumerate(document["shapes"] or [], 1):
        if shape["label"] not in NO_CLASS:
            group = shape.get("group_id")
            objects[number if group is None else (shape["label"], group)].append((number, shape))
    rows = [
        attempt(f"shape {parts[0][0]}", file, _row, [shape for _, shape in parts], frame)
        for parts in objects.values()
    ]
    flags = [name for name, is_set in (document.get("flags") or {}).items() if is_set is True]
    rows += [Row(f"flag {name!r}", file, name) for name in flags if name not in NO_CLASS]
    return Listing("LabelMe", rows or [Row("its image", file)])


def _row(where: str, file: str, parts: list[Shape], frame: Frame | None) -> Row:
    points = [number for shape in parts for number in _outline(shape)]
    label = text_of(parts[0]["label"], where)
    return Row(where, file, label, region=region_of(points, Style.CORNERS, frame))


def _outline(shape: Shape) -> list[float]:
    """A turned rectangle lists its four corners, as a polygon would."""
    points = numbers_of([value for point in shape["points"] for value in point], None)
    if shape.get("shape_type") == "circle":  # Its centre, and a point on it.
        (x, y), radius = points[:2], math.dist(points[:2], points[2:])
        return [x - radius, y - radius, x + radius, y + radius]
    if shape.get("shape_type") == "mask":  # Its first pixel, and its last.
        return [*points[:2], points[2] + 1, points[3] + 1]
    return points
