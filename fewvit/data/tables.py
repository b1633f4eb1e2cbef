"""CSV, TSV, JSON and JSON Lines files -> rows of (file, label, group), all as text."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from fewvit.errors import FewvitError, listing

MAX_BYTES = 256 * 2**20
MAX_NESTING = 32
HEADER_WITHIN = 50  # Lines. Spreadsheets put titles above the header.

# For each column, its usual names in tiers. An earlier tier wins; two of one tier are ambiguous.
COLUMNS = {
    "file": [
        {"filename", "file", "path", "filepath", "imagepath", "imgpath", "imagefile", "fname"},
        {"image", "img", "photo", "picture", "imagename", "imagefilename", "images", "files"},
        {"imageid", "id"},
    ],
    "label": [
        {"label", "labels", "class", "classname", "labelname", "category", "categoryname"},
        {"classes", "target", "text", "species", "product", "tag", "classid", "y"},
    ],
    "group": [{"group", "groupid", "groups"}],
}


class Row(NamedTuple):
    where: str
    file: str
    label: str
    group: str


def read_rows(path: Path) -> list[Row]:
    if path.stat().st_size > MAX_BYTES:
        raise FewvitError(f"{path} is over the limit of {MAX_BYTES >> 20} MB for a label file.")
    try:
        text = _decode(path.read_bytes())
        as_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
        return list(_json_rows(text) if as_json else _csv_rows(text))
    except (ValueError, OSError) as error:
        raise FewvitError(f"Cannot read the label file {path}: {error}") from None


def _decode(data: bytes) -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8. Save the file as UTF-8.") from None
    if "\0" in text:
        raise ValueError("it holds NUL bytes. Save the file as UTF-8.")
    return text


def _columns(header: Sequence[str], where: str) -> list[int | None] | None:
    """Return the positions of file, label and group, or None if this is no header."""
    names = [re.sub(r"[\W_]", "", name).lower() for name in header]
    found = [
        next(filter(None, ([i for i, n in enumerate(names) if n in tier] for tier in tiers)), [])
        for tiers in COLUMNS.values()
    ]
    if not (found[0] and found[1]):
        return None
    for column, matches in zip(COLUMNS, found, strict=True):
        if len(matches) > 1:
            rivals = listing([repr(header[i]) for i in matches], separator=" and ")
            raise ValueError(f"{where}: {rivals} could each be the {column}. Rename all but one.")
    return [matches[0] if matches else None for matches in found]


def _csv_rows(text: str) -> Iterator[Row]:
    lines = io.StringIO(text, newline="")
    for number, line in enumerate(islice(lines, HEADER_WITHIN), 1):
        for delimiter in ",;\t|":
            header = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            if columns := _columns(header, f"line {number}"):
                return _csv_body(lines, delimiter, header, columns, number)
    raise ValueError("no line names a file column and a label column. Add a header: filename,label")


def _csv_body(
    lines: Iterable[str], delimiter: str, header: list[str], columns: list[int | None], skipped: int
) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    header = [name.strip() for name in header]
    width = max(i for i, name in enumerate(header) if name) + 1
    try:
        for raw in reader:
            cells, where = [cell.strip() for cell in raw], f"line {skipped + reader.line_num}"
            if any(cells[width:]):
                raise ValueError(
                    f"{where} has more cells than the header. Quote a value that holds "
                    f"{delimiter!r}."
                )
            if any(cells) and cells != header:
                row = Row(
                    where, *("" if i is None or i >= len(cells) else cells[i] for i in columns)
                )
                if re.search(r"[\r\n]", row.file + row.label):
                    raise ValueError(f"a cell that ends on {where} spans lines. Close its quote.")
                yield row
    except csv.Error as error:
        raise ValueError(f"line {skipped + reader.line_num}: {error}") from None


def _json_values(text: str) -> Iterator[Any]:
    """Yield one document, or the documents of JSON Lines. Numbers stay as they were written."""
    depth = 0
    for match in re.finditer(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|([\[{])|([\]}])', text):
        depth += bool(match[1]) - bool(match[2])
        if depth > MAX_NESTING:
            raise ValueError(f"it nests deeper than the limit of {MAX_NESTING} levels.")
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=_without_rivals)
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


def _json_rows(text: str) -> Iterator[Row]:
    records = list(_json_values(text))
    if len(records) == 1 and isinstance(records[0], list):
        records = records[0]
    elif len(records) == 1 and isinstance(whole := records[0], dict) and not _columns([*whole], ""):
        lists = [value for value in whole.values() if isinstance(value, list)]
        if len(lists) == 1:  # {"annotations": [...]}
            records = lists[0]
        elif all(isinstance(value, str) for value in whole.values()):  # {"a.jpg": "cat"}
            records = [{"file": file, "label": label} for file, label in whole.items()]
    for number, record in enumerate(records, 1):
        where = f"entry {number}"
        columns = _columns([*record], where) if isinstance(record, dict) else None
        if not columns:
            raise ValueError(f'{where} is not like {{"filename": "a.jpg", "labels": "cat"}}.')
        values = list(record.values())
        yield Row(where, *("" if i is None else _json_text(values[i], where) for i in columns))


def _json_text(value: Any, where: str) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, list | dict):
        raise ValueError(f"{where} holds several values where one string belongs.")
    if isinstance(value, bool):
        return json.dumps(value)
    return (value or "").strip()
