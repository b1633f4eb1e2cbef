"""A table's cells, from CSV, JSON or a workbook, and what a column of them holds."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from fewvit.datasets.formats.columns import is_image_name, key_of
from fewvit.datasets.formats.source import text_of

SAMPLE = 50  # Rows that show what a column holds.
FLAGS = dict.fromkeys(("", "0", "0.0", "false"), False) | dict.fromkeys(("1", "1.0", "true"), True)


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
