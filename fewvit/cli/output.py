"""Printing results. A command gives both JSON and words, and `--json` decides which are printed.

Labels and paths are shown as text, whatever they hold.
"""

import json
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import click

from fewvit import ranks
from fewvit.errors import printable


def lines_of(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def wants_json() -> bool:
    return click.get_current_context().meta.get("as_json", False)


def say(text: str = "") -> None:
    if ranks.current().leads and not wants_json():
        click.echo(printable(text))


def say_json(*values: Any) -> None:
    for value in values if ranks.current().leads and wants_json() else ():
        click.echo(json.dumps(value))


def pairs(data: Mapping[str, str]) -> str:
    return "  ".join(f"{key}={value}" for key, value in data.items())


def table(rows: Iterable[Sequence[object]]) -> None:
    if wants_json():
        return
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip_longest(*cells, fillvalue="")]
    for row in cells:
        padded = (cell + " " * (widths[place] - _width(cell)) for place, cell in enumerate(row))
        say("  ".join(padded).rstrip())


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)
