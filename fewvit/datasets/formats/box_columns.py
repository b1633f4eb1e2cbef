"""The columns of a table that make up a box."""

import re
from itertools import product

from fewvit.datasets.formats.boxes import FRACTIONS, Region, Style, frame_of, numbers_of, region_of
from fewvit.datasets.formats.columns import key_of
from fewvit.datasets.formats.table import SAMPLE, Table
from fewvit.errors import listing

LARGEST_FRACTION = 1.5  # A box may reach over the edge.
BOX_COLUMNS = {
    "xmin ymin xmax ymax": Style.CORNERS,
    "x1 y1 x2 y2": Style.CORNERS,
    "x0 y0 x1 y1": Style.CORNERS,
    "left top right bottom": Style.CORNERS,
    "xtl ytl xbr ybr": Style.CORNERS,
    "centerx centery width height": Style.CENTRE_AND_SIZE,
    "xcenter ycenter width height": Style.CENTRE_AND_SIZE,
    "cx cy width height": Style.CENTRE_AND_SIZE,
    "xcenter ycenter w h": Style.CENTRE_AND_SIZE,
    "cx cy w h": Style.CENTRE_AND_SIZE,
    "xmin ymin width height": Style.CORNER_AND_SIZE,
    "xmin ymin w h": Style.CORNER_AND_SIZE,
    "left top width height": Style.CORNER_AND_SIZE,
    "x y w h": Style.CORNER_AND_SIZE,
    "x y width height": Style.CORNER_AND_SIZE,
    "bbox": Style.CORNER_AND_SIZE,  # As in COCO.
}
PREFIXES = ("bbox", "box", "roi", "")
BOX_PARTS = {"xmin", "ymin", "xmax", "ymax", "box", "boxes", "bboxes", "boundingbox"}


def find(table: Table) -> tuple[list[str], Style | None]:
    for prefix, (parts, style) in product(PREFIXES, BOX_COLUMNS.items()):
        found = table.keyed(keys := [prefix + part for part in parts.split()])
        are_classes = all(map(table.holds_flags, found))  # One-hot letters or directions.
        if list(map(key_of, found)) == keys and not are_classes:
            return found, style
    if loose := [name for name in table.keyed(sorted(BOX_PARTS)) if _holds_numbers(table, name)]:
        raise ValueError(
            f"{table.header_place}: a box cannot be made of {listing(loose)}. Give it the four "
            "columns xmin, ymin, xmax and ymax, or rename these to use whole images."
        )
    return [], None


def regions(table: Table, header: list[str], style: Style) -> list[Region | None]:
    """A row with no box means the whole image."""
    rows = zip(*(table.columns[name] for name in header), strict=True)
    boxes = [
        numbers_of(cells if len(cells) > 1 else cells[0], where) if any(cells) else None
        for where, cells in zip(table.places, rows, strict=True)
    ]
    if any(boxes) and all(max(box) < LARGEST_FRACTION for box in boxes if box):
        if re.fullmatch("(b?box|roi)?x?", key_of(header[0])):
            raise ValueError(
                f"{table.header_place}: its boxes are fractions, and could begin at a corner or "
                "at the centre. Name the columns left, top, width, height or cx, cy, w, h."
            )
        return [region_of(box, style, FRACTIONS) if box else None for box in boxes]
    size = [table.columns[name] for name in table.keyed(["width", "height"]) if name not in header]
    frames = map(frame_of, *size) if len(size) == 2 else [None] * len(boxes)
    return [
        region_of(box, style, frame) if box else None
        for box, frame in zip(boxes, frames, strict=True)
    ]


def _holds_numbers(table: Table, name: str) -> bool:
    """A column named box may as well hold a class, or the name of a carton."""
    cells = "".join(map(str, table.columns[name][:SAMPLE]))
    is_one_number = key_of(name).endswith(("min", "max"))
    return is_one_number or len(re.findall(r"\d+", cells)) >= 4 * min(len(table.places), SAMPLE)
