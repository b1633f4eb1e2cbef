"""DATA, in any of its forms -> a list of examples."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

from fewvit.datasets.discovery import NO_COLUMN, read_folder
from fewvit.datasets.examples import Dataset, Example, similar_names
from fewvit.datasets.folders import CLASS_FOLDERS, ONE_FOLDER
from fewvit.datasets.formats.finder import Finder
from fewvit.datasets.formats.reading import read_labels
from fewvit.datasets.formats.source import SUFFIXES, Source
from fewvit.datasets.inputs import gather
from fewvit.datasets.objects import read_object
from fewvit.datasets.tree import is_container
from fewvit.errors import FewvitError, complain, listing, log, plural
from fewvit.images.sources import path_of

# A folder or label file, {label: images}, (image, label) pairs, or a data set of another library.
Data = Any
CLASSES_NAMED = 4
LONGEST_SYMBOL = 2  # Characters. Such labels as a and A are meant to differ.


def load_examples(
    data: Data, strict: bool = False, label_column: str | None = None
) -> list[Example]:
    return read(data, strict, label_column).examples


def read(data: Data, strict: bool = False, label_column: str | None = None) -> Dataset:
    """Say how the data was read, and what was left out. If `strict`, stop on that."""
    path = path_of(data)
    if not isinstance(label_column, str | None):
        raise FewvitError(f"--label-column takes a name, not {label_column!r}.")
    if path is None:
        found = read_object(data, label_column, strict)
    else:
        found = _read_path(Path(path), label_column)
    _announce(path or "the data", found, strict)
    labels = {example.label for example in found.examples}
    if found.layout == ONE_FOLDER or (path and len(labels) == 1 and is_container(*labels)):
        log.warning(f"{path} has no class folders or label file, so its images are one class.")
    if alike := similar_names(sorted(label for label in labels if len(label) > LONGEST_SYMBOL)):
        pairs = listing([" and ".join(map(repr, names)) for names in alike], 5, "; ")
        log.warning(f"These classes are apart, but their names are nearly the same: {pairs}.")
    if label_column not in (None, NO_COLUMN) and found.layout in (ONE_FOLDER, CLASS_FOLDERS):
        log.warning(f"--label-column does not apply to {path}, which has no label file.")
    return found


def _read_path(path: Path, label_column: str | None) -> Dataset:
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a long name)
        raise FewvitError(f"There is no folder or label file {path}.")
    if path.is_dir():
        return read_folder(path, label_column)
    if path.suffix.lower() not in SUFFIXES:
        raise FewvitError(
            f"{path} is neither a folder nor a label file that fewvit reads "
            f"({listing(SUFFIXES)}). Unpack an archive, and save a spreadsheet as CSV."
        )
    column = None if label_column == NO_COLUMN else label_column
    return read_labels(Source(path, Finder(path)), column).dataset()


def _announce(name: str, found: Dataset, strict: bool) -> None:
    if not found.examples:
        advice = " ".join(found.remarks) or "Put each class's photos in a folder of its own."
        raise FewvitError(f"There are no labelled images in {name}. {advice}")
    sizes = Counter(example.label for example in found.examples)
    classes = listing([f"{label[:40]}: {size:,}" for label, size in sizes.items()], CLASSES_NAMED)
    log.info(
        f"Read {name} as {found.layout}: {plural(len(found.examples), 'image')} in "
        f"{plural(len(sizes), 'class')} ({classes})."
    )
    for remark in found.remarks:
        complain(remark, strict)


def load_strangers(data: Data | None, strict: bool, label_column: str | None) -> list[Example]:
    """Load images of no enrolled class. They need no labels, so a flat folder or a list will do."""
    if data is None:
        return []
    if (path := path_of(data)) and Path(path).is_dir():
        found = read_folder(Path(path), label_column, beside=False)
        if not found.layout.startswith((CLASS_FOLDERS, ONE_FOLDER)):
            _announce(path, found, strict)
            return found.examples
    elif not isinstance(data, list) or any(isinstance(item, tuple) for item in data):
        return load_examples(data, strict, label_column)
    images = gather(data, strict)
    log.info(f"Read {path or 'the list'} as {plural(len(images), 'image')} of other classes.")
    return [Example(image, Path(path_of(image) or "").parent.name) for image in images]


def first_of_each(examples: list[Example], shots: int) -> list[Example]:
    seen: Counter[str] = Counter()
    kept = []
    for example in examples:
        seen[example.label] += 1
        if seen[example.label] <= shots:
            kept.append(example)
    return kept
