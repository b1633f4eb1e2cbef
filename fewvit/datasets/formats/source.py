"""What every reader is given, and what it returns."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from fewvit.datasets.formats.boxes import Region
from fewvit.datasets.formats.finder import Finder
from fewvit.errors import listing, plural
from fewvit.files import read_up_to

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".manifest")
SUFFIXES = (".csv", ".tsv", ".txt", *JSON_SUFFIXES)
MAX_MEGABYTES = 256
MAX_VALUES = 10_000_000  # Each takes some 60 bytes once it is parsed, however short it is.
MAX_NESTING = 32
VALUE_MARKS = dict.fromkeys(JSON_SUFFIXES, ",[{\n") | {".json": ",[{"}  # Each brings one value.


class NoLabelsError(ValueError):
    """The file is sound, but gives no image a label."""


class OtherShapeError(NoLabelsError):
    """It is JSON that no reader knows, so it may yet hold labels."""


class WholeNumber(str):
    """A JSON integer, as it was written."""

    __slots__ = ()


class Row(NamedTuple):
    where: str  # Such as "line 3".
    file: str
    label: str
    group: str = ""
    region: Region | None = None
    problem: str = ""  # Why the row cannot be used.


@dataclass
class Listing:
    layout: str  # In a user's words.
    rows: list[Row]
    column: str | None = None  # Where the labels came from, if there was a choice.
    is_explicit: bool = True  # The file itself says that they are labels.
    remarks: list[str] = field(default_factory=list)  # What was left out.


class Source:
    """A label file, which is read and parsed when a reader first asks."""

    def __init__(self, path: Path, finder: Finder) -> None:
        self.path, self.finder = path, finder

    @cached_property
    def text(self) -> str:
        data = read_up_to(self.path, MAX_MEGABYTES)
        try:
            text = data.decode(json.detect_encoding(data))  # Any Unicode, with or without a mark.
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise ValueError(f"line {line} is not UTF-8. Save the file as UTF-8.") from None
        marks = VALUE_MARKS.get(self.path.suffix.lower(), ",;\t|\n\r")
        require_few_values(sum(map(text.count, marks)))
        return text

    @property
    def is_json(self) -> bool:
        return self.path.suffix.lower() in JSON_SUFFIXES

    @cached_property
    def document(self) -> Any:
        """The JSON value, or a list of them for JSON Lines. Numbers stay text."""
        values = list(_json_values(self.text)) if self.is_json else [None]
        return values[0] if len(values) == 1 else values


def require_few_values(count: int) -> None:
    if count > MAX_VALUES:
        raise ValueError(f"it holds more than the limit of {MAX_VALUES:,} values. Split it.")


def text_of(value: Any, where: str) -> str:
    """Return a JSON value as the text of a cell."""
    if isinstance(value, list) and len(value) <= 1:
        value = value[0] if value else None
    if isinstance(value, list | dict):
        raise ValueError(
            f"{where} holds several values where one string belongs. Give each image one label, "
            "or export boxes as COCO or CSV."
        )
    if isinstance(value, float):
        raise ValueError(f"{where} holds {json.dumps(value)} where a name belongs.")
    return json.dumps(value) if isinstance(value, bool) else str(value or "")


def left_out(names: list[str], noun: str, why: str) -> list[str]:
    """Return a remark on these, if there are any."""
    return [f"Leaving out {plural(len(names), noun)} {why}: {listing(names, 5)}."] if names else []


def _json_values(text: str) -> Iterator[Any]:
    depth = 0
    for match in re.finditer(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|([\[{])|([\]}])', text):
        depth += bool(match[1]) - bool(match[2])
        if depth > MAX_NESTING:
            raise ValueError(f"it nests deeper than the limit of {MAX_NESTING} levels.")
    decoder = json.JSONDecoder(
        parse_int=WholeNumber,
        parse_float=str,
        parse_constant={"NaN": None, "Infinity": math.inf, "-Infinity": -math.inf}.get,
        object_pairs_hook=_without_rivals,
    )
    content, position = re.compile(r"\S"), 0
    while start := content.search(text, position):
        value, position = decoder.raw_decode(text, start.start())
        yield value


def _without_rivals(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if record.setdefault(key, value) != value:
            raise ValueError(f"{key!r} is given twice, as {record[key]!r} and {value!r}.")
    return record
