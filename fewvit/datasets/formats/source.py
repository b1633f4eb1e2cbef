"""What every reader is given, and what it returns."""

import io
import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, ParseError

from fewvit.datasets.folder_names import Split
from fewvit.datasets.formats.boxes import Region
from fewvit.datasets.formats.locator import Locator
from fewvit.datasets.problems import Cause, Grade, Problem
from fewvit.errors import cause_of
from fewvit.files import read_up_to

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".manifest")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
YAML_SUFFIXES = (".yaml", ".yml")
SUFFIXES = (*TABLE_SUFFIXES, *WORKBOOK_SUFFIXES, *JSON_SUFFIXES, ".xml", *YAML_SUFFIXES)
MAX_MEGABYTES, YAML_MEGABYTES = 256, 1
MAX_VALUES = 10_000_000  # Each takes some 60 bytes once it is parsed, however short it is.
XML_COST = 2  # A tag counts as so many values.
MAX_NESTING = 32
VALUE_MARKS = dict.fromkeys(JSON_SUFFIXES, ",[{\n") | {".json": ",[{"}  # Each brings one value.
MALFORMED = (ValueError, KeyError, IndexError, TypeError, AttributeError)
NOT_ONE_OBJECT = Cause("box", "marked as a crowd or as difficult", "", Grade.REMARK)
TAG_BESIDE_BOXES = Cause("tag", "of a whole image, beside boxes", "", Grade.REMARK)


class Request(NamedTuple):
    """What the caller wants of the data."""

    label_column: str | None = None
    splits: tuple[Split, ...] = ("train",)  # If the labels have several, the first that is there.
    fence: Path | None = None  # No file outside this folder may be read.


class NoLabelsError(ValueError):
    """The file is sound, but gives no image a label."""


class WholeNumber(str):
    """A JSON integer, as it was written."""

    __slots__ = ()


class Row(NamedTuple):
    """One label. An image that is listed with no label has a row with none."""

    where: str  # Such as "line 3".
    file: str | Path  # As it is written, or else the image itself.
    label: str | None = None
    group: str = ""
    region: Region | None = None
    problem: str = ""  # Why the row cannot be used.
    split: Split | None = None
    remark: Cause | None = None  # Why it is passed over, though nothing is wrong with it.


@dataclass
class Listing:
    layout: str  # In a user's words.
    rows: list[Row]
    column: str | None = None  # Where the labels came from, if there was a choice.
    is_explicit: bool = True  # The file itself says that they are labels.
    has_folder_column: bool = False  # So its folders are places, and no classes.
    problems: list[Problem] = field(default_factory=list)


class Source:
    """A label file, which is read and parsed when a reader first asks."""

    def __init__(self, path: Path, locator: Locator | None = None) -> None:
        self.path, self.locator, self.suffix = path, locator or Locator(path), path.suffix.lower()

    @cached_property
    def text(self) -> str:
        data = read_up_to(self.path, MAX_MEGABYTES)
        try:
            text = data.decode(json.detect_encoding(data))  # Any Unicode, with or without a mark.
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise ValueError(
                f'line {line} is not UTF-8. Save the file as UTF-8: Excel calls that "CSV UTF-8". '
                "Or give the .xlsx workbook itself."
            ) from None
        marks = VALUE_MARKS.get(self.suffix, ",;\t|\n\r")
        require_few_values(sum(map(text.count, marks)))
        return text

    @cached_property
    def document(self) -> Any:
        """The JSON value, or a list of them for JSON Lines. Numbers stay text."""
        values = list(_json_values(self.text)) if self.suffix in JSON_SUFFIXES else [None]
        return values[0] if len(values) == 1 else values

    @cached_property
    def xml(self) -> Element | None:
        return _xml_root(read_up_to(self.path, MAX_MEGABYTES)) if self.suffix == ".xml" else None

    @cached_property
    def yaml(self) -> Any:
        """Every value stays text, so that the classes `no` and `007` do."""
        return _yaml_value(read_up_to(self.path, YAML_MEGABYTES))


def attempt(where: str, file: str, read: Callable[..., Row], *arguments: Any) -> Row:
    """Return `read(where, file, *arguments)`. A fault in one row must not hide the others."""
    try:
        return read(where, file, *arguments)
    except MALFORMED as error:
        return Row(where, file, "", problem=explained(error))


def explained(error: Exception) -> str:
    if isinstance(error, OSError):
        return cause_of(error)
    if isinstance(error, KeyError):
        return f"an entry lacks the key {error}."
    return (
        str(error) if isinstance(error, ValueError) else f"an entry has the wrong type ({error})."
    )


def without_tags(rows: list[Row]) -> list[Row]:
    """Where a labelling tool has both, the boxes are the classes and a tag is a note."""
    if not any(row.region for row in rows):
        return rows
    return [r if r.region or not r.label else r._replace(remark=TAG_BESIDE_BOXES) for r in rows]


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


def _require_shallow(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ValueError(f"it nests deeper than the limit of {MAX_NESTING} levels.")


def _xml_root(data: bytes) -> Element:
    from defusedxml import DefusedXmlException, ElementTree

    require_few_values(XML_COST * data.count(b"<") + data.count(b"="))
    depth = 0
    try:
        for event, element in ElementTree.iterparse(io.BytesIO(data), ("start", "end")):
            _require_shallow(depth := depth + (1 if event == "start" else -1))
            element.tag = element.tag.rpartition("}")[2]  # Without its namespace.
    except DefusedXmlException:
        raise ValueError("it declares XML entities, which fewvit refuses. Remove them.") from None
    except (ParseError, LookupError) as error:
        raise ValueError(
            f"it is not sound XML in its stated encoding, or UTF-8: {error}."
        ) from None
    return element


def _yaml_value(data: bytes) -> Any:
    import yaml

    depth = 0
    try:
        for event in yaml.parse(data, yaml.BaseLoader):
            if isinstance(event, yaml.AliasEvent):
                raise ValueError("it has a YAML alias, which fewvit refuses. Write the value out.")
            depth += isinstance(event, yaml.CollectionStartEvent)
            _require_shallow(depth := depth - isinstance(event, yaml.CollectionEndEvent))
        return yaml.load(data, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"it is not sound YAML in UTF-8: {' '.join(str(error).split())}") from None


def _json_values(text: str) -> Iterator[Any]:
    depth = 0
    for match in re.finditer(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|([\[{])|([\]}])', text):
        depth += bool(match[1]) - bool(match[2])
        _require_shallow(depth)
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
