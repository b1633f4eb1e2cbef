"""Printing results. Labels and paths are shown as text, whatever they hold."""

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


def say(text: str = "") -> None:
    if ranks.current().leads:
        click.echo(printable(text))


def say_json(value: Any) -> None:
    say(json.dumps(value))


def report(as_json: bool, value: Any, text: str) -> None:
    say(json.dumps(value) if as_json else text)


def pairs(data: Mapping[str, str]) -> str:
    return "  ".join(f"{key}={value}" for key, value in data.items())


def table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip_longest(*cells, fillvalue="")]
    for row in cells:
        padded = (
            cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=False)
        )
        say("  ".join(padded).rstrip())


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)
