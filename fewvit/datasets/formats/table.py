"""A table of labels, from CSV, JSON or a workbook: which columns are the file and the label."""

import re
from collections.abc import Iterator

from fewvit.datasets.folder_names import SPLITS, Split, words_of
from fewvit.datasets.formats import columns as names
from fewvit.datasets.formats.box_columns import box_columns
from fewvit.datasets.formats.cells import SAMPLE, Table, flag_of
from fewvit.datasets.formats.columns import key_of
from fewvit.datasets.formats.locator import Locator
from fewvit.datasets.formats.source import Listing, NoLabelsError, Row
from fewvit.errors import listing

# A decimal number, perhaps with its unit, a date or a time, a checksum, or a web address.
MEASURED = re.compile(
    r"-?\d+[.,]\d*[1-9]\d* ?\D{0,3}|\d{1,4}([-/.:])\d\d?\1\d{2,4}([T ].*)?|(?=.*[a-f])[\da-f]{32,}"
    r"|https?://.*"
)
ANY_LABEL = "\0"  # As the column that is wanted, it gives every row the same label.


def interpret(table: Table, locator: Locator, wanted: str | None) -> Listing:
    if wanted == ANY_LABEL:
        table.columns[ANY_LABEL] = ["object"] * len(table.places)
    label = names.named_column(list(table.columns), wanted) if wanted else None
    file = _file_column(table, locator, [name for name in table.columns if name != label])
    folder, boxes = _folder_column(table, locator, file), box_columns(table)
    group = _only(table, table.keyed(names.GROUP_NAMES), "group")
    taken = (file, *boxes.names)
    rest = [name for name in table.columns if name not in taken and _may_hold_labels(table, name)]
    if folder in rest and not names.is_label_name(folder) and len(names.likely_labels(rest)) > 1:
        rest.remove(folder)
    blanks = [""] * len(table.places)
    if not label and (flags := _one_hot_columns(table, rest)):
        labels, problems = zip(*_one_hot_labels(table, flags), strict=True)
        layout, is_explicit = f"{table.layout}, with one 0-or-1 column per class", not any(problems)
    else:
        label = label or _label_column(table, rest)
        labels, problems = tuple(table.texts(label)), tuple(blanks)
        layout = f"{table.layout}, labelled by column {label!r}"
        is_explicit = bool(wanted) or names.is_label_name(label)
    files = _paths(table, folder, file)
    groups = map(str.strip, table.texts(group) if group and group != label else blanks)
    regions = [None] * len(files)
    rows = list(
        map(Row, table.places, files, labels, groups, regions, problems, _splits(table, label))
    )
    found = Listing(layout + boxes.layout, boxes.given_to(rows), label, is_explicit)
    found.has_folder_column = folder not in (None, label)
    return found


def _folder_column(table: Table, locator: Locator, file: str) -> str | None:
    """Find the column whose cells, put before the file names, lead to most of the images."""
    files = table.texts(file)[:SAMPLE]
    are_whole = all(map(locator.is_as_written, files))
    knows = locator.is_as_written if are_whole else locator.knows

    def share_found(name: str) -> float:
        pairs = zip(table.columns[name], files, strict=False)
        paths = [_joined(cell, each) for cell, each in pairs if cell and isinstance(cell, str)]
        return sum(map(knows, paths)) / max(1, len(paths))

    shares = {n: share_found(n) for n in table.columns if n != file and not table.holds_images(n)}
    best = max(shares, key=shares.__getitem__, default=None)
    if best is not None and shares[best] > 0.5:
        return best
    # If its images are gone, their namesakes in other folders must not stand in for them.
    named = (name for name in shares if names.FOLDER_NAMES.fullmatch(key_of(name)))
    return None if are_whole or any("/" in f or "\\" in f for f in files) else next(named, None)


def _paths(table: Table, folder: str | None, file: str) -> list[str]:
    files = table.texts(file)
    return list(map(_joined, [""] * len(files) if folder is None else table.texts(folder), files))


def _joined(folder: str, name: str) -> str:
    folder, name = folder.strip().rstrip("/\\"), name.strip()
    return f"{folder}/{name}" if folder and name else name


def _splits(table: Table, label: str | None) -> list[Split | None]:
    for name in table.keyed(sorted(names.SPLIT_NAMES)):
        if name != label:
            return [SPLITS.get(str(cell).strip().lower()) for cell in table.columns[name]]
    return [None] * len(table.places)


def _file_column(table: Table, locator: Locator, header: list[str]) -> str:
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
        if any(locator.knows(str(cell)) for cell in table.columns[name][:SAMPLE] if cell):
            return name
    raise NoLabelsError(
        f"no column names an image: {listing([repr(name) for name in header])}. "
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


def _looks_like_labels(table: Table, name: str) -> bool:
    """Unless it is named so, a column of measurements, serial numbers or splits is none."""
    cells = [str(cell).strip() for cell in table.columns[name] if cell]
    if names.is_label_name(name):
        return True
    is_measured = 2 * sum(bool(MEASURED.fullmatch(cell)) for cell in cells) > len(cells)
    is_numbered = (
        len(table.columns) > 2
        and not name.isdigit()
        and all(re.fullmatch(r"[1-9]\d*", cell) for cell in cells)
    )
    is_serial = is_numbered or (key_of(name) != "id" and "id" in words_of(name))
    is_unique = 1 < len(cells) == len(set(cells))
    is_split = all(cell.lower() in SPLITS for cell in cells)
    return not (is_measured or is_split or (is_serial and is_unique))


def _label_column(table: Table, rest: list[str]) -> str:
    likely = names.likely_labels(rest)
    if not any(_looks_like_labels(table, name) for name in likely):
        likely = []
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


def _one_hot_columns(table: Table, rest: list[str]) -> list[str]:
    """A class may have any name, so columns that mark each row once are taken at their word."""
    binary, likely = list(filter(table.holds_flags, rest)), names.likely_labels(rest)
    if any(names.is_label_name(name) and name not in binary for name in likely):
        return []
    possible = [name for name in binary if names.likely_labels([name])]  # Not such as `fold`.
    has_label = any(key_of(name) in names.PLAINLY_LABEL for name in likely)
    classes = possible if has_label else binary
    if len(classes) > 1 and not any(problem for _, problem in _one_hot_labels(table, classes)):
        return classes
    return possible if len(possible) > 1 and not has_label and set(likely) <= set(binary) else []


def _one_hot_labels(table: Table, flags: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each row's label and its problem."""
    for cells in zip(*(table.columns[name] for name in flags), strict=True):
        marked = [name for name, cell in zip(flags, cells, strict=True) if flag_of(cell)]
        if len(marked) == 1:
            yield marked[0], ""
        else:
            classes = listing(marked, 5, " and ") or "no class"
            yield "", f"it marks {classes}. Mark one, or choose a column with --label-column."
