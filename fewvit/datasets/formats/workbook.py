"""Excel workbooks. The sheet that has labels is read as the table that it shows."""

import csv
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from fewvit.datasets.archives import opened_zip
from fewvit.datasets.formats import delimited
from fewvit.datasets.formats.source import (
    MAX_MEGABYTES,
    WORKBOOK_SUFFIXES,
    Listing,
    NoLabelsError,
    Source,
    require_few_values,
)
from fewvit.errors import first_line, listing
from fewvit.files import read_up_to

MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
EXACT_BELOW = 10**15  # Excel keeps 15 digits of a number.


def read(source: Source, label_column: str | None) -> Listing | None:
    if source.suffix not in WORKBOOK_SUFFIXES:
        return None
    found, errors = {}, []
    for name, text in _sheets_of(source.path).items():
        try:
            found[name] = delimited.read_text(text, source.locator, label_column)
        except ValueError as error:
            errors.append(error)
    if len(found) > 1:
        raise ValueError(
            f"the sheets {listing(list(map(repr, found)))} each hold labels. Hide all but one."
        )
    faults = [error for error in errors if not isinstance(error, NoLabelsError)]
    if not found or (faults and not label_column):
        raise (faults or errors or [NoLabelsError("it has no sheet.")])[0]
    ((name, table),) = found.items()
    table.layout = f"its sheet {name!r}: {table.layout}"
    return table


def _sheets_of(file: Path) -> dict[str, str]:
    """Return each visible sheet as lines of text, with tabs between the cells."""
    import openpyxl

    stream = io.BytesIO(read_up_to(file, MAX_MEGABYTES))
    parts = opened_zip(stream, MAX_MEGABYTES * 2**20)
    try:
        with warnings.catch_warnings(action="ignore"):  # About styles and other parts of no use.
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
            with closing(book):
                sheets = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
                return {sheet.title: _as_text(sheet, parts) for sheet in sheets}
    except Exception as error:  # It raises many kinds on a damaged file.
        cause = first_line(error.__cause__ or error)
        raise ValueError(f"it is not a workbook that fewvit can read: {cause}") from None


def _as_text(sheet: Any, parts: ZipFile) -> str:
    """A cell that is merged with those below it holds for each of their rows."""
    from openpyxl.utils import range_boundaries

    rows, text, filled = list(_rows(sheet)), io.StringIO(), 0
    for merged in MERGED.findall(parts.read(sheet._worksheet_path)):  # It reads none by itself.
        column, first, _, last = range_boundaries(merged.decode())
        below = rows[first:last] if first < len(rows) and column <= len(rows[first - 1]) else []
        require_few_values(filled := filled + column * len(below))
        for row in filter(any, below):
            row += [""] * (column - len(row))
            row[column - 1] = rows[first - 1][column - 1]
    csv.writer(text, "excel-tab").writerows(rows)
    return text.getvalue()


def _rows(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some programs state them wrongly.
    cells = 0
    for row in sheet.iter_rows():
        require_few_values(cells := cells + len(row) + 10)
        yield list(map(_shown, row))


def _shown(cell: Any) -> str:
    """The code 007 is often the number 7, in the format 000."""
    value = cell.value
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else re.sub(r"\r?\n", " ", str(value))
    if abs(value) >= EXACT_BELOW:
        return f"{value:.14E}"
    if digits := re.fullmatch(r"(0+)(?:\.(0+))?", cell.number_format or ""):
        decimals = len(digits[2] or "")
        return f"{value:0{len(digits[0])}.{decimals}f}"
    return f"{value:.15g}"
