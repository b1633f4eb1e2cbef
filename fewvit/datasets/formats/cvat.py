"""CVAT's XML, for images or for the frames of a video."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from fewvit.datasets.folder_names import split_of
from fewvit.datasets.formats.boxes import (
    Frame,
    Region,
    Style,
    frame_of,
    numbers_of,
    region_of,
    turn_of,
)
from fewvit.datasets.formats.source import Listing, Row, Source, attempt


def read(source: Source, label_column: str | None) -> Listing | None:
    if (root := source.xml) is None or root.tag != "annotations":
        return None
    return Listing("CVAT's XML", [*_of_images(root), *_of_tracks(root)])


def _of_images(root: Element) -> Iterator[Row]:
    """A project keeps each subset's images in a folder of that name."""
    for image in root.findall("image"):
        name, subset = image.attrib["name"], image.get("subset", "")
        where, file = f"image {name!r}", f"//{subset}/{name}" if subset else name
        frame = frame_of(image.get("width"), image.get("height"))
        rows = [attempt(where, file, _row, shape, frame) for shape in image] or [Row(where, file)]
        yield from (row._replace(split=split_of(subset)) for row in rows)


def _of_tracks(root: Element) -> Iterator[Row]:
    """The boxes of one track show one object, so they are a group."""
    frame = frame_of(
        *(root.findtext(f"meta//original_size/{side}") for side in ("width", "height"))
    )
    for track in root.findall("track"):
        name = f"track {track.get('id')}"
        for shape in (each for each in track if each.get("outside") != "1"):
            shape.set("label", track.get("label", ""))
            file = f"frame_{int(shape.attrib['frame']):06}"
            yield attempt(f"{name}, {file}", file, _row, shape, frame)._replace(group=name)


def _row(where: str, file: str, shape: Element, frame: Frame | None) -> Row:
    region = None if shape.tag == "tag" else _region(shape, frame)
    return Row(where, file, shape.attrib["label"], region=region)


def _region(shape: Element, frame: Frame | None) -> Region:
    """A shape turns about its centre."""

    def numbers(names: str) -> list[float]:
        return numbers_of([shape.attrib[name] for name in names.split()], None)

    turn = turn_of(shape.get("rotation"))
    if shape.tag == "box":
        return region_of(numbers("xtl ytl xbr ybr"), Style.CORNERS, frame, turn)
    if shape.tag == "ellipse":
        x, y, a, b = numbers("cx cy rx ry")
        return Region(x - a, y - b, x + a, y + b, frame, turn, is_round=True)
    if shape.tag == "mask":
        return region_of(numbers("left top width height"), Style.CORNER_AND_SIZE, frame)
    if shape.tag == "cuboid":
        return region_of(numbers("xtl1 ytl1 xbr1 ybr1 xtl2 ytl2 xbr2 ybr2"), Style.CORNERS, frame)
    points = ";".join(each.attrib["points"] for each in shape.iter() if "points" in each.attrib)
    return region_of(numbers_of(points, None), Style.CORNERS, frame)
