"""A table of labels, from CSV or JSON: which columns are the file, label, group and box."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from fewvit.datasets.formats import columns as names
from fewvit.datasets.formats.boxes import FRACTIONS, Region, Style, frame_of, numbers_of, region_of
from fewvit.datasets.formats.columns import is_image_name, key_of
from fewvit.datasets.formats.finder import Finder
from fewvit.datasets.formats.source import Listing, NoLabelsError, Row, text_of
from fewvit.datasets.tree import SPLITS
from fewvit.errors import listing

SAMPLE = 50  # Rows that show what a column holds.
FLAGS = dict.fromkeys(("", "0", "0.0", "false"), False) | dict.fromkeys(("1", "1.0", "true"), True)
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


@dataclass
class Table:
    layout: str
    columns: dict[str, list[Any]]  # A cell is text, or any JSON value.
    places: list[str]  # Of the rows.
    header_place: str

    def keyed(self, keys: Iterable[str]) -> list[str]:
        return [name for key in keys for name in self.columns if key_of(name) == key]

    def texts(self, name: str) -> list[str]:
        return list(map(text_of, self.columns[name], self.places))

    def holds_images(self, name: str) -> bool:
        cells = [cell for cell in self.columns[name][:SAMPLE] if cell]
        return 2 * sum(map(is_image_name, cells)) > len(cells)

    def holds_flags(self, name: str) -> bool:
        cells = self.columns[name]
        return any(cells) and all(flag_of(cell) is not None for cell in cells)

    def variety(self, *header: str) -> int:
        """Count the different values of a column, or of several together."""
        return len(set(zip(*(map(str, self.columns[name]) for name in header), strict=True)))


def flag_of(cell: Any) -> bool | None:
    return FLAGS.get(str(cell or "").strip().lower())


def interpret(table: Table, finder: Finder, wanted: str | None) -> Listing:
    label = names.named_column(list(table.columns), wanted) if wanted else None
    file = _file_column(table, finder, [name for name in table.columns if name != label])
    boxes, style = _box_columns(table)
    group = _only(table, table.keyed(names.GROUP_NAMES), "group")
    rest = [n for n in table.columns if n not in (file, *boxes) and _may_hold_labels(table, n)]
    blanks = [""] * len(table.places)
    if not label and (flags := _one_hot_columns(table, rest)):
        labels, problems = zip(*_one_hot_labels(table, flags), strict=True)
        layout, is_explicit = f"{table.layout}, with one 0-or-1 column per class", not any(problems)
    else:
        label = label or _label_column(table, rest)
        labels, problems = tuple(table.texts(label)), tuple(blanks)
        layout = f"{table.layout}, labelled by column {label!r}"
        is_explicit = bool(wanted) or names.is_label_name(label)
    files = map(str.strip, table.texts(file))
    groups = map(str.strip, table.texts(group) if group and group != label else blanks)
    regions = _regions(table, boxes, style) if style else [None] * len(blanks)
    rows = list(map(Row, table.places, files, labels, groups, regions, problems))
    layout += f", cut to boxes of {style.value}" if style else ""
    remarks = [*_mixed_splits(table), *_unnamed_boxes(table, label)]
    return Listing(layout, rows, label, is_explicit, remarks)


def _file_column(table: Table, finder: Finder, header: list[str]) -> str:
    """What a column holds counts for more than its name: `id` may stand beside `frame`."""
    holding = [name for name in header if table.holds_images(name)]
    found = names.image_columns(holding) or holding[:1] or names.image_columns(header)
    if len(found) == 2:  # Such as filename and path. The longer says more.
        short, long = sorted(found, key=lambda name: len(str(table.columns[name][:1])))
        if all(map(str.endswith, table.texts(long), table.texts(short))):
            return long
    if file := _only(table, found, "file"):
        return file
    for name in header[:2]:
        if any(finder.knows(str(cell)) for cell in table.columns[name][:SAMPLE] if cell):
            return name
    raise NoLabelsError(
        f"none of its columns names image files: {listing([repr(name) for name in header])}. "
        "Name that column filename."
    )


def _only(table: Table, found: list[str], role: str) -> str | None:
    if len(found) > 1:
        rivals = listing([repr(name) for name in found], separator=" and ")
        raise ValueError(
            f"{table.header_place}: {rivals} could each be the {role}. Rename all but one."
        )
    return found[0] if found else None


def _may_hold_labels(table: Table, name: str) -> bool:
    is_filled = any(table.columns[name]) and not table.holds_images(name)
    return is_filled or names.is_label_name(name)


def _label_column(table: Table, rest: list[str]) -> str:
    likely = names.likely_labels(rest)
    if len(likely) == 2 and (worded := _one_numbers_the_other(table, likely)):
        classes = [name for name in likely if key_of(name) in names.CLASS_NAMES]
        likely = classes if len(classes) == 1 else [worded]
    if len(likely) == 1 and key_of(likely[0]) not in names.PLAINLY_LABEL:
        # A column that makes one class of everything is seldom the label, if another would not.
        others = names.likely_labels([name for name in rest if name not in likely])
        if table.variety(likely[0]) == 1:
            likely += [name for name in others if table.variety(name) > 1]
    return names.only_label(likely, list(table.columns), table.header_place)


def _one_numbers_the_other(table: Table, pair: list[str]) -> str | None:
    """Of two columns such as class_id and class_name, return the one in words."""
    worded = [n for n in pair if not all(str(cell).strip().isdigit() for cell in table.columns[n])]
    are_alike = table.variety(*pair) == table.variety(pair[0]) == table.variety(pair[1])
    are_named = all(map(names.is_label_name, pair))
    return worded[0] if len(worded) == 1 and are_alike and are_named else None


def _mixed_splits(table: Table) -> Iterator[str]:
    for name in table.keyed(sorted(names.SPLIT_NAMES)):
        splits = {SPLITS.get(str(cell).strip().lower()) for cell in table.columns[name]}
        if "train" in splits and splits & {"val", "test"}:
            yield (
                f"Its column {name!r} marks training and test images, and all are read together. "
                "To keep them apart, make a file for each."
            )


def _unnamed_boxes(table: Table, label: str | None) -> Iterator[str]:
    unnamed = [cells for name, cells in table.columns.items() if name.isdigit() and name != label]
    numeric = [cells for cells in unnamed if cells and re.fullmatch(r"[\d. ]+", str(cells[0]))]
    if label and len(numeric) >= 4:
        yield "Using whole images. If its numbers are boxes, name their columns in a header."


def _one_hot_columns(table: Table, rest: list[str]) -> list[str]:
    """A class may have any name, so columns that mark each row once are taken at their word."""
    binary, likely = list(filter(table.holds_flags, rest)), names.likely_labels(rest)
    for name in likely:
        is_other_label = names.is_label_name(name) and name not in binary
        if is_other_label or key_of(name) in names.PLAINLY_LABEL:
            return []
    if len(binary) > 1 and not any(problem for _, problem in _one_hot_labels(table, binary)):
        return binary
    possible = [name for name in binary if names.likely_labels([name])]  # Not such as `fold`.
    return possible if len(possible) > 1 and set(likely) <= set(binary) else []


def _one_hot_labels(table: Table, flags: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each row's label and its problem."""
    for cells in zip(*(table.columns[name] for name in flags), strict=True):
        marked = [name for name, cell in zip(flags, cells, strict=True) if flag_of(cell)]
        if len(marked) == 1:
            yield marked[0], ""
        else:
            classes = listing(marked, 5, " and ") or "no class"
            yield "", f"it marks {classes}. Mark one, or choose a column with --label-column."


def _box_columns(table: Table) -> tuple[list[str], Style | None]:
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


def _regions(table: Table, header: list[str], style: Style) -> list[Region | None]:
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
