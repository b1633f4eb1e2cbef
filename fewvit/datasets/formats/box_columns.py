"""The columns of a table that hold boxes."""

import math
import re
from itertools import product
from typing import Any

from fewvit.datasets.formats.boxes import (
    FRACTIONS,
    LARGEST_FRACTION,
    Frame,
    Style,
    frame_of,
    numbers_of,
    region_of,
    turn_of,
)
from fewvit.datasets.formats.cells import SAMPLE, Table
from fewvit.datasets.formats.columns import key_of
from fewvit.datasets.formats.source import Row
from fewvit.errors import listing

BOX_COLUMNS = {
    "x1 y1 x2 y2 x3 y3 x4 y4": Style.CORNERS,
    "x0 y0 x1 y1 x2 y2 x3 y3": Style.CORNERS,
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
TURN = re.compile(r"(?:b?box)?(?:angle|rotation|theta)(deg|rad)?(?:rees|ians)?")
NUMBER = re.compile(r"\s*(-?[\d.,]+([eE][-+]?\d+)?)?\s*")


class BoxColumns:
    """A row with no box means the whole image."""

    def __init__(self, table: Table, header: list[str], style: Style) -> None:
        self._table, self._header, self._style = table, header, style
        turns = (n for n in table.columns if header and TURN.fullmatch(key_of(n)))
        self._turn = next((name for name in turns if _holds_angles(table, name)), None)
        self.names = [*header, self._turn]
        self.layout = f", with boxes of {style.value}" if header else ""

    def given_to(self, rows: list[Row]) -> list[Row]:
        if not self._header:
            return rows
        boxes: list[list[float]] = []
        for place, cells in enumerate(zip(*map(self._table.columns.get, self._header))):  # noqa: B905
            try:
                box = cells[0] if len(cells) == 1 else cells
                boxes.append(numbers_of(box, max(4, len(cells))) if any(cells) else [])
            except ValueError as error:
                boxes.append([])
                rows[place] = rows[place]._replace(problem=str(error))
        if not any(boxes):
            return rows
        return [  # A row with neither a box nor a label is a scene with no object.
            row._replace(region=region_of(box, self._style, frame, turn))
            if box
            else row._replace(label=row.label or None)
            for row, box, frame, turn in zip(
                rows, boxes, self._frames(boxes), self._degrees(), strict=True
            )
        ]

    def _frames(self, boxes: list[list[float]]) -> list[Frame | None]:
        table = self._table
        if any(boxes) and all(max(box) < LARGEST_FRACTION for box in boxes if box):
            if re.fullmatch("(b?box|roi)?x?", key_of(self._header[0])):
                raise ValueError(
                    f"{table.header_place}: its boxes are fractions, and could begin at a corner "
                    "or at the centre. Name the columns left, top, width, height or cx, cy, w, h."
                )
            return [FRACTIONS] * len(boxes)
        size = [table.columns[n] for n in table.keyed(["width", "height"]) if n not in self._header]
        return list(map(frame_of, *size)) if len(size) == 2 else [None] * len(boxes)

    def _degrees(self) -> list[float]:
        """The box around a turned one is the same for either direction."""
        table, name = self._table, self._turn
        turns = [turn_of(cell) for cell in table.columns[name]] if name else []
        if not name or not any(turns) or len(self._header) > 4:
            return [0] * len(table.places)
        if self._style is Style.CORNER_AND_SIZE:
            raise ValueError(
                f"{table.header_place}: its boxes could turn about their corner or their centre. "
                f"Give them as cx, cy, w, h, or rename {name!r} if they do not turn."
            )
        if "rad" in key_of(name):
            return list(map(math.degrees, turns))
        if "deg" not in key_of(name) and max(map(abs, turns)) <= math.tau:
            raise ValueError(
                f"{table.header_place}: {name!r} could be in degrees or in radians. Name it "
                "angle_deg or angle_rad."
            )
        return turns


def box_columns(table: Table) -> BoxColumns:
    for prefix, (parts, style) in product(PREFIXES, BOX_COLUMNS.items()):
        found = table.keyed(keys := [prefix + part for part in parts.split()])
        if list(map(key_of, found)) == keys and not all(map(table.holds_flags, found)):
            return BoxColumns(table, found, style)  # Flags are one-hot letters or directions.
    if loose := [name for name in table.keyed(sorted(BOX_PARTS)) if _holds_boxes(table, name)]:
        raise ValueError(
            f"{table.header_place}: a box cannot be made of {listing(loose)}. Give it the four "
            "columns xmin, ymin, xmax and ymax, or rename these to use whole images."
        )
    return BoxColumns(table, [], Style.CORNERS)


def _holds_boxes(table: Table, name: str) -> bool:
    """A column named box may as well hold a class, or the name of a carton."""
    cells = "".join(map(str, table.columns[name][:SAMPLE]))
    is_one_number = key_of(name).endswith(("min", "max"))
    return is_one_number or len(re.findall(r"\d+", cells)) >= 4 * min(len(table.places), SAMPLE)


def _holds_angles(table: Table, name: str) -> bool:
    """A column named angle may as well hold front and side."""
    cells: list[Any] = table.columns[name]
    return all(NUMBER.fullmatch(str(cell or "")) for cell in cells)
