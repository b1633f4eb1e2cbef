"""CSV and TSV files, and plain lists of a path and a label, with or without a header."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import islice, product
from typing import NamedTuple

from fewvit.datasets.formats import columns as names
from fewvit.datasets.formats.cells import Table
from fewvit.datasets.formats.columns import is_image_name
from fewvit.datasets.formats.locator import Locator
from fewvit.datasets.formats.source import (
    TABLE_SUFFIXES,
    Listing,
    NoLabelsError,
    Source,
    require_few_values,
)
from fewvit.datasets.formats.table import interpret

HEADER_WITHIN = 50  # Lines. Spreadsheets put titles above the header.
SPACES = " "
DELIMITERS = ("\t", ",", ";", "|", SPACES)

Line = tuple[int, list[str]]  # Its number, and its cells.


class Start(NamedTuple):
    delimiter: str
    skipped: int  # Lines above the first row.
    header: list[str] | None


class Split(NamedTuple):
    """One way to read a line."""

    number: int  # From 0.
    delimiter: str
    cells: list[str]

    def as_header(self) -> Start:
        return Start(self.delimiter, self.number + 1, self.cells)


def read(source: Source, label_column: str | None) -> Listing | None:
    if source.suffix not in TABLE_SUFFIXES:
        return None
    return read_text(source.text, source.locator, label_column)


def read_text(text: str, locator: Locator, label_column: str | None) -> Listing:
    lines = io.StringIO(text, newline="")
    start = _find_start([line[:10_000] for line in islice(lines, HEADER_WITHIN)], locator)
    require_few_values(text.count(start.delimiter))
    lines.seek(0)
    body = enumerate(islice(lines, start.skipped, None), start.skipped + 1)
    rows = _words(body, start.header) if start.delimiter == SPACES else _records(body, start)
    return interpret(_table(rows, start), locator, label_column)


def _find_start(lines: list[str], locator: Locator) -> Start:
    """Go by the usual names of columns, or else by the first line that names an image."""
    splits = [
        Split(number, delimiter, [cell.strip() for cell in cells])
        for (number, line), delimiter in product(enumerate(lines), DELIMITERS)
        if sum(map(bool, cells := _split(line, delimiter))) > 1
        and not (delimiter == SPACES and is_image_name(line) and locator.knows(line.strip()))
    ]
    for split in filter(_is_usual_header, splits):
        return split.as_header()
    for split in splits:
        if any(map(is_image_name, split.cells)):
            return _start_above(split, splits)
    for split in splits:  # The names may have no extension.
        if any(map(locator.knows, split.cells[:2])):
            return _start_above(split, splits)
    for split in splits:  # Or the images may be missing.
        if split.delimiter != SPACES and names.image_columns(split.cells):
            return split.as_header()
    raise NoLabelsError(
        "no column names an image beside a label. Each line needs both, as in: filename,label"
    )


def _is_usual_header(split: Split) -> bool:
    if any(map(is_image_name, split.cells)):
        return False
    has_both = names.image_columns(split.cells) and any(map(names.is_label_name, split.cells))
    return bool(has_both) and (split.delimiter != SPACES or len(split.cells) == 2)


def _start_above(row: Split, splits: list[Split]) -> Start:
    """Given a line that is a row, find the header above it, if there is one."""
    alike = [split for split in splits if split.delimiter == row.delimiter]
    above = [split for split in alike if split.number < row.number]
    if named := [split for split in above if names.image_columns(split.cells)]:
        return named[-1].as_header()
    wide = [split for split in above if len(split.cells) >= len(row.cells)]
    if not wide or row.delimiter == SPACES:
        return Start(row.delimiter, row.number, None)
    values = {cell for split in alike if split.number >= row.number for cell in split.cells if cell}
    if values.isdisjoint(wide[0].cells):
        return wide[0].as_header()
    return Start(row.delimiter, wide[0].number, None)  # It is a row, whose image is missing.


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter != SPACES:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    words = line.split()
    if any(each in line for each in DELIMITERS[:-1]) and not any(map(is_image_name, words[:-1])):
        return []
    end = next((place for place, word in enumerate(words[:-1], 1) if is_image_name(word)), 1)
    return [" ".join(words[:end]), *words[end:]]  # A path may hold spaces.


def _words(lines: Iterable[tuple[int, str]], header: list[str] | None) -> list[Line]:
    """What follows the path is one label, unless every line has as many words, with a number."""
    rows = [(number, _split(line, SPACES) or [line.strip()]) for number, line in lines]
    rests = [cells[1:] for _, cells in rows if any(cells)]
    are_columns = len(set(map(len, rests))) == 1 and all(
        any(re.fullmatch(r"-?[\d.]+", word) for word in rest) for rest in rests
    )
    if len(header) > 2 if header else are_columns:
        return rows
    return [(number, [cells[0], " ".join(cells[1:])]) for number, cells in rows]


def _records(lines: Iterable[tuple[int, str]], start: Start) -> Iterator[Line]:
    text = (line for _, line in lines)
    reader = csv.reader(text, delimiter=start.delimiter, skipinitialspace=True)
    number = start.skipped + 1
    try:
        for cells in reader:
            if start.skipped + reader.line_num > number and _swallows_rows(cells, start):
                raise csv.Error("a quote runs on over the next rows")
            yield number, cells
            number = start.skipped + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"line {number}: {error}. Close the quote that opens there, or remove it."
        ) from None


def _swallows_rows(cells: list[str], start: Start) -> bool:
    """A note may span lines, but none of those should look like a row."""
    lines = [line.replace('"', "") for cell in cells for line in cell.splitlines()[1:]]
    inner = [line.split(start.delimiter) for line in lines]
    if any(map(is_image_name, cells)):
        return any(len(line) > 1 and any(map(is_image_name, line)) for line in inner)
    return any(len(line) >= max(2, len(start.header or cells) - 1) for line in inner)


def _table(lines: Iterable[Line], start: Start) -> Table:
    rows = [
        (f"line {number}", cells)
        for number, cells in lines
        if any(stripped := [cell.strip() for cell in cells]) and stripped != start.header
    ]
    header = start.header or [str(number) for number in range(1, len(rows[0][1]) + 1)]
    width = max(place for place, name in enumerate(header, 1) if name)
    require_few_values(width * len(rows))
    for where, cells in rows:
        if any(cell.strip() for cell in cells[width:]):
            raise ValueError(
                f"{where} has more cells than the {'header' if start.header else 'first row'}. "
                f"Quote a value that holds {start.delimiter!r}."
            )
    columns: dict[str, list[str]] = {}
    for place, name in enumerate(header[:width]):
        cells = [row[place] if place < len(row) else "" for _, row in rows]
        if columns.setdefault(name, cells) != cells and name:
            raise ValueError(f"line {start.skipped} names two columns {name!r}. Rename one.")
    layout = "a table" if start.header else "a list with no header"
    return Table(layout, columns, [where for where, _ in rows], f"line {max(start.skipped, 1)}")
