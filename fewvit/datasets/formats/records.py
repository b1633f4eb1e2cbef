"""JSON that lists images as objects, as Hugging Face does, or as pairs, or in a mapping."""

from collections.abc import Iterator
from typing import Any

from fewvit.datasets.formats.cells import Table
from fewvit.datasets.formats.columns import image_columns, is_image_name
from fewvit.datasets.formats.locator import Locator
from fewvit.datasets.formats.source import (
    JSON_SUFFIXES,
    Listing,
    NoLabelsError,
    Row,
    Source,
    require_few_values,
)
from fewvit.datasets.formats.table import interpret

EXAMPLE = '{"filename": "a.jpg", "label": "cat"}'


def read(source: Source, label_column: str | None) -> Listing | None:
    if source.suffix not in JSON_SUFFIXES:
        return None
    places, records, bare = [], [], []
    for number, entry in enumerate(_entries(source.document, source.locator), 1):
        if not (entry and isinstance(entry, dict)):
            raise ValueError(f"entry {number} is not like {EXAMPLE}.")
        objects = list(_each_object(entry, where := f"entry {number}"))
        places += [where] * len(objects)
        records += objects
        bare += [] if objects else [(where, entry)]
    if not records:
        raise NoLabelsError(f"it has no entries like {EXAMPLE}.")
    keys = dict.fromkeys(key for record in records for key in record)
    require_few_values(len(keys) * len(records))
    columns = {key: [record.get(key) for record in records] for key in keys}
    table = Table("JSON records", columns, places, "entry 1")
    found = interpret(table, source.locator, label_column)
    for where, entry in bare:
        found.rows += [Row(where, name) for name in filter(is_image_name, entry.values())][:1]
    return found


def _entries(document: Any, locator: Locator) -> Iterator[Any]:
    if isinstance(document, list):
        for entry in document:
            is_pair = isinstance(entry, list) and len(entry) == 2 and is_image_name(entry[0])
            yield {"file": entry[0], "label": entry[1]} if is_pair else entry
    elif not isinstance(document, dict) or _is_record(document):
        yield document
    elif any(map(is_image_name, document)) or all(isinstance(v, str) for v in document.values()):
        for file, value in document.items():  # {"a.jpg": "cat"}
            yield (value if isinstance(value, dict) else {"label": value}) | {"file": file}
    elif all(_are_images(value, locator) for value in document.values()):
        for label, files in document.items():  # {"cat": ["a.jpg"]}
            yield from ({"file": file, "label": label} for file in files)
    else:  # {"annotations": [...]}
        lists = [v for v in document.values() if isinstance(v, list) and not _is_words(v)]
        yield from _entries(lists[0], locator) if len(lists) == 1 else [None]


def _is_record(document: dict[str, Any]) -> bool:
    return any(isinstance(document[key], str) for key in image_columns(list(document)))


def _are_images(value: Any, locator: Locator) -> bool:
    is_list = isinstance(value, list) and _is_words(value)
    return is_list and all(is_image_name(name) or locator.knows(name) for name in value[:1])


def _is_words(values: list[Any]) -> bool:
    return all(isinstance(value, str) for value in values)


def _each_object(entry: dict[str, Any], where: str) -> Iterator[dict[str, Any]]:
    """Hugging Face lists an image's boxes as "objects": {"bbox": [...], "category": [...]}."""
    objects = entry.get("objects")
    if not isinstance(objects, dict) or not all(isinstance(v, list) for v in objects.values()):
        yield entry
        return
    if len({len(values) for values in objects.values()}) > 1:
        raise ValueError(f"{where} has lists of different lengths in its objects.")
    shared = {key: value for key, value in entry.items() if key != "objects"}
    keys = ["category" if key == "categories" else key for key in objects]
    for values in zip(*objects.values(), strict=True):
        yield dict(zip(keys, values, strict=True)) | shared
