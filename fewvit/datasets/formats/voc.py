"""Pascal VOC: one XML file for each image. roLabelImg and the first LabelMe write it too."""

import math
from xml.etree.ElementTree import Element

from fewvit.datasets.formats.boxes import (
    Frame,
    Region,
    Style,
    frame_of,
    numbers_of,
    region_of,
    turn_of,
)
from fewvit.datasets.formats.source import NOT_ONE_OBJECT, Listing, Row, Source, attempt


def read(source: Source, label_column: str | None = None) -> Listing | None:
    if (root := source.xml) is None or root.tag != "annotation":
        return None
    file = _text(root, "filename") or source.path.stem
    frame = frame_of(_text(root, "size/width"), _text(root, "size/height"))
    rows = [
        attempt(f"object {number}", file, _row, each, frame)
        for number, each in enumerate(root.findall("object"), 1)
        if _text(each, "deleted") != "1"
    ]
    return Listing("Pascal VOC", rows or [Row("its image", file)])


def _row(where: str, file: str, found: Element, frame: Frame | None) -> Row:
    remark = NOT_ONE_OBJECT if _text(found, "difficult").lower() in ("1", "true") else None
    return Row(where, file, _text(found, "name"), region=_region(found, frame), remark=remark)


def _region(found: Element, frame: Frame | None) -> Region | None:
    """The box of a `part`, such as a hand, is not the object's."""
    if (turned := found.find("robndbox[angle]")) is not None:
        numbers = numbers_of([_text(turned, tag) for tag in ("cx", "cy", "w", "h")])
        radians = turn_of(_text(turned, "angle"))
        return region_of(numbers, Style.CENTRE_AND_SIZE, frame, math.degrees(radians))
    for tag in ("bndbox", "robndbox", "polygon"):
        if (shape := found.find(tag)) is not None:
            xs, ys = ([e.text for e in shape.iter() if e.tag.startswith(axis)] for axis in "xy")
            if len(xs) != len(ys) or len(xs) < 2:
                raise ValueError(f"its {tag} lacks a corner, such as xmin or ymax.")
            points = numbers_of(
                [value for pair in zip(xs, ys, strict=True) for value in pair], None
            )
            turn = turn_of(_text(found, "attributes/attribute[name='rotation']/value"))
            box = region_of(points, Style.CORNERS, frame, turn)
            # VOC counts pixels from 1, and both corners belong to the box.
            return box._replace(left=box.left - 1, top=box.top - 1) if tag == "bndbox" else box
    if found.find("segm") is not None or found.find("point") is not None:
        raise ValueError("it has a mask or a point, and no bndbox.")
    return None


def _text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()
