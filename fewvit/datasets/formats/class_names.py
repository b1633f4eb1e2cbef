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
    r"(?i).*\.(names|labels|ya?ml)"
    r"|[\W_]?((class|label|category)(es|s)?[ _-]?(names?|list|map)?|categories|names"
    r"|id2label|label2id)\.(txt|csv|tsv|json)"
)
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


def find(folders: Iterable[Path]) -> ClassNames | None:
    """Return the names that these folders give. A data.yaml says most, so it comes first."""
    found = [names for folder in folders for names in map(read, _files_in(folder)) if names]
    for first, second in combinations(found, 2):
        if any(second.names.get(number, name) != name for number, name in first.names.items()):
            raise FewvitError(
                f"{first.source.path} and {second.source.path} give the classes different names. "
                "Remove one."
            )
    return max(found, key=lambda n: (n.source.suffix in YAML_SUFFIXES, len(n.names)), default=None)


def read(file: Path) -> ClassNames | None:
    """Return None for a file that holds something else."""
    if not FILE_NAME.fullmatch(file.name):
        return None
    source = Source(file)
    try:
        names = _names_in(source)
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


def _names_in(source: Source) -> dict[int, Any]:
    if source.suffix in YAML_SUFFIXES:
        is_config = re.search(r"^\W*names\W*:", source.text, re.MULTILINE)
        return _of_config(source.yaml) if is_config or source.path.stem == "data" else {}
    if source.suffix in JSON_SUFFIXES:
        return _numbered(source.document)
    lines = [line.strip() for line in source.text.strip().splitlines()]
    if any(is_image_name(word) for line in lines for word in re.split(r'[\s,;"]', line)):
        return {}
    matches = list(map(NUMBERED.fullmatch, lines))
    has_header = lines and not matches[0] and source.suffix in (".csv", ".tsv")
    names = {int(match[1]): match[2] for match in matches if match}
    if len(set(names.values())) == len(lines) - bool(has_header) and min(names, default=2) < 2:
        return names
    if names and len(names) >= len(lines) - 1 and min(names) < 2 and source.suffix != ".txt":
        return {}  # Numbered images with their labels.
    if has_header and key_of(lines[0]) in ("name", "class", "classname", "label"):
        return dict(enumerate(lines[1:]))
    return {} if has_header and re.search("[,;\t]", lines[0]) else dict(enumerate(lines))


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
