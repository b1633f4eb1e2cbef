"""Deciding which columns of a table are the file, the label, the group and the box."""

import re
from collections.abc import Iterator

from fewvit.datasets.formats import box_columns, one_hot
from fewvit.datasets.formats import columns as names
from fewvit.datasets.formats.columns import key_of
from fewvit.datasets.formats.finder import Finder
from fewvit.datasets.formats.source import Listing, NoLabelsError, Row
from fewvit.datasets.formats.table import SAMPLE, Table
from fewvit.datasets.splits import SPLITS
from fewvit.errors import listing


def interpret(table: Table, finder: Finder, wanted: str | None) -> Listing:
    label = names.named_column(list(table.columns), wanted) if wanted else None
    file = _file_column(table, finder, [name for name in table.columns if name != label])
    boxes, style = box_columns.find(table)
    group = _only(table, table.keyed(names.GROUP_NAMES), "group")
    rest = [n for n in table.columns if n not in (file, *boxes) and _may_hold_labels(table, n)]
    blanks = [""] * len(table.places)
    if not label and (flags := one_hot.class_columns(table, rest)):
        labels, problems = zip(*one_hot.labels_of(table, flags), strict=True)
        layout, is_explicit = f"{table.layout}, with one 0-or-1 column per class", not any(problems)
    else:
        label = label or _label_column(table, rest)
        labels, problems = tuple(table.texts(label)), tuple(blanks)
        layout = f"{table.layout}, labelled by column {label!r}"
        is_explicit = bool(wanted) or names.is_label_name(label)
    files = map(str.strip, table.texts(file))
    groups = map(str.strip, table.texts(group) if group and group != label else blanks)
    regions = box_columns.regions(table, boxes, style) if style else [None] * len(blanks)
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
