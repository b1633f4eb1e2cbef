"""The file that gives numbered classes their names, such as data.yaml or classes.txt."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from fewvit.datasets.formats.columns import is_image_name, key_of
from fewvit.datasets.formats.source import (
    JSON_SUFFIXES,
    MALFORMED,
    YAML_SUFFIXES,
    Row,
    Source,
    WholeNumber,
    explained,
)
from fewvit.errors import FewvitError

FILE_NAME = re.compile(
    r"(?i).*\.(names|labels|ya?ml)|.*(class|label|cat).*(map|name).*\.json"
    r"|[\W_]?((class|label|category)(es|s)?[ _-]?(names?|list|map)?|categories|names"
    r"|id2label|label2id)\.(txt|csv|tsv|json)"
)
HEADERS = ("name", "class", "classname", "label")
NUMBERED = re.compile(r'"?(\d{1,9})"?[\s,;:]+"?(.*?)"?')


class ClassNames(NamedTuple):
    source: Source
    names: dict[int, str]

    def given_to(self, rows: list[Row]) -> list[Row]:
        return [self._named(row) if row.label else row for row in rows]

    def _named(self, row: Row) -> Row:
        if name := self.names.get(int(row.label or 0)):
            return row._replace(label=name)
        return row._replace(problem=f"{self.source.path} has no name for the class {row.label}.")


def find(folders: Iterable[Path], firsts: tuple[int, ...] = (0, 1)) -> ClassNames | None:
    """Return the names that these folders give. A data.yaml says most, so it comes first."""
    files = (file for folder in folders for file in _files_in(folder))
    found = [names for file in files if (names := read(file, firsts))]
    for first, second in combinations(found, 2):
        if any(second.names.get(number, name) != name for number, name in first.names.items()):
            raise FewvitError(
                f"{first.source.path} and {second.source.path} give the classes different names. "
                "Remove one."
            )
    return max(found, key=lambda n: (n.source.suffix in YAML_SUFFIXES, len(n.names)), default=None)


def read(file: Path, firsts: tuple[int, ...] = (0, 1)) -> ClassNames | None:
    """Return None for a file that holds something else. Its numbers begin at one of `firsts`."""
    return read_any(file, firsts) if FILE_NAME.fullmatch(file.name) else None


def read_any(file: Path, firsts: tuple[int, ...] = (0, 1)) -> ClassNames | None:
    """As `read`, whatever the file is called."""
    source = Source(file)
    try:
        names = _names_in(source, firsts)
    except (*MALFORMED, OSError) as error:
        raise FewvitError(f"Cannot read the class names in {file}: {explained(error)}") from None
    are_names = names and all(isinstance(name, str) for name in names.values())
    return ClassNames(source, names) if are_names else None


def for_list(file: Path, rows: list[Row]) -> tuple[list[Row], Path | None]:
    """Give numbered labels the names from a file beside their list, and return that too."""
    labels = {row.label.strip() for row in rows if row.label}
    if not (labels and all(re.fullmatch(r"\d{1,9}", label) for label in labels)):
        return rows, None
    found = None if read(file) else find([file.parent])
    if not found or labels <= set(found.names.values()):  # They are names already.
        return rows, None
    numbers = set(map(int, labels))
    if 0 in found.names and min(numbers) > 0 and max(numbers) == len(found.names):
        found = found._replace(names={number + 1: name for number, name in found.names.items()})
    return found.given_to(rows), found.source.path


def _files_in(folder: Path) -> Iterator[Path]:
    with suppress(OSError):
        yield from sorted(file for file in folder.iterdir() if file.name[0] != ".")


def _names_in(source: Source, firsts: tuple[int, ...]) -> dict[int, Any]:
    if source.suffix in YAML_SUFFIXES:
        is_config = re.search(r"^\W*names\W*:", source.text, re.MULTILINE)
        return _of_config(source.yaml) if is_config or source.path.stem == "data" else {}
    if source.suffix in JSON_SUFFIXES:
        return _numbered(source.document)
    if not (lines := [line.strip() for line in source.text.strip().splitlines()]):
        raise ValueError("it is empty.")
    if any(is_image_name(word) for line in lines for word in re.split(r'[\s,;"]', line)):
        return {}
    is_table = source.suffix in (".csv", ".tsv")
    if is_table and not NUMBERED.fullmatch(lines[0]):
        is_header = key_of(lines[0]) in HEADERS or re.search("[,;\t]", lines[0])
        lines = lines[1:] if is_header else lines
    if names := _own_numbers(lines, firsts):
        return names
    has_columns = is_table and any(re.search("[,;\t]", line) for line in lines)
    return {} if has_columns else dict(enumerate(lines))


def _own_numbers(lines: list[str], firsts: tuple[int, ...]) -> dict[int, str]:
    """Lines such as "0 cat" carry their numbers, if those leave no gap and the names differ."""
    names = {int(found[1]): found[2] for line in lines if (found := NUMBERED.fullmatch(line))}
    is_whole = any(sorted(names) == [*range(first, first + len(lines))] for first in firsts)
    return names if is_whole and len(set(names.values())) == len(lines) else {}


def _of_config(config: Any) -> dict[int, Any]:
    names = _numbered(config.get("names")) if isinstance(config, dict) else {}
    if names and config.get("nc", str(len(names))) != str(len(names)):
        raise ValueError(f"its nc is {config['nc']}, but it has {len(names)} names.")
    return names


def _numbered(names: Any) -> dict[int, Any]:
    if isinstance(names, list):
        return {} if any(map(is_image_name, names)) else dict(enumerate(names))
    if isinstance(names, dict) and all(map(str.isdecimal, names)):
        return {int(number): name for number, name in names.items()}
    if isinstance(names, dict) and all(isinstance(each, WholeNumber) for each in names.values()):
        is_inverse = len(set(names.values())) == len(names) and not any(map(is_image_name, names))
        return {int(number): name for name, number in names.items() if is_inverse}
    return {}
