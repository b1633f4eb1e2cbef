"""DATA, in any of its forms -> a list of examples."""

import os
import random
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fewvit.data import label_files
from fewvit.data.example import Example, clean_label, path_of
from fewvit.data.folders import gather, read_folders, walk
from fewvit.errors import FewvitError, listing, log, plural

# A folder or label file, {label: images}, (image, label) pairs, a torch Dataset or a Taskset.
Data = Any
LABEL_FILE = "annotations.json"  # In a folder, it is read in place of the class folders.
IDLE_TASKS = 300


def load_examples(data: Data, strict: bool = False) -> list[Example]:
    return read(data, strict)[0]


def read(data: Data, strict: bool = False) -> tuple[list[Example], list[str]]:
    """Return the examples, and the names of any empty class folders."""
    empty: list[str] = []
    if not isinstance(data, str | os.PathLike):
        examples = _from_python(data)
    elif not (path := Path(data)).exists():
        raise FewvitError(f"There is no folder or label file {path}.")
    elif (path / LABEL_FILE).is_file():
        examples = label_files.read_label_file(path / LABEL_FILE)
        with suppress(FewvitError):  # The label file needs no folder to be readable.
            _warn_of_unlisted(path, examples)
    elif path.is_dir():
        examples, empty = read_folders(path, strict)
    elif path.suffix.lower() in label_files.SUFFIXES:
        examples = label_files.read_label_file(path)
    else:
        raise FewvitError(f"{path} is not a folder of class folders, nor a CSV, TSV or JSON file.")
    if not examples:
        name = data if isinstance(data, str | os.PathLike) else "The data"
        raise FewvitError(f"{name} holds no labelled images. Put each class's photos in a folder.")
    return examples, empty


def _warn_of_unlisted(folder: Path, examples: list[Example]) -> None:
    """`images/` may hold more than one label file lists, but class folders are meant to be read."""
    listed = {example.image for example in examples}
    filed = (i for inner, images in walk(folder) if inner != folder / "images" for i in images)
    if unlisted := [image for image in filed if image not in listed]:
        log.warning(
            f"Leaving out {plural(len(unlisted), 'image')} that {folder / LABEL_FILE} does "
            f"not list: {listing(unlisted, 5)}. List them, or delete it to read the folders."
        )


def load_strangers(data: Data | None, strict: bool) -> list[Example]:
    """Load images of no enrolled class. They need no labels, so a flat folder or a list will do."""
    if data is None:
        return []
    if isinstance(data, str | os.PathLike):
        unlabelled = Path(data).is_dir() and not Path(data, LABEL_FILE).is_file()
    else:
        unlabelled = isinstance(data, list) and not any(isinstance(item, tuple) for item in data)
    if not unlabelled:
        return load_examples(data, strict)
    return [Example(image, Path(path_of(image) or "").parent.name) for image in gather(data)]


def first_of_each(examples: list[Example], shots: int) -> list[Example]:
    seen: Counter[str] = Counter()
    kept = []
    for example in examples:
        seen[example.label] += 1
        if seen[example.label] <= shots:
            kept.append(example)
    return kept


def _from_python(data: Data) -> list[Example]:
    items: Iterable[Any]
    if isinstance(data, Mapping):
        items = ((image, label) for label, images in data.items() for image in gather(images))
    elif hasattr(data, "sample_task_description"):
        items = (data.dataset[i] for i in _reachable(data))
    elif hasattr(data, "__len__") and hasattr(data, "__getitem__"):
        items = (data[i] for i in range(len(data)))
    else:
        items = data
    names = getattr(data, "classes", None)  # As torchvision's data sets name their numbers.
    examples = []
    try:
        for image, label in items:
            value = label.item() if hasattr(label, "item") else label
            name = names[value] if names is not None and isinstance(value, int) else value
            examples.append(Example(image, clean_label(name)))
    except (TypeError, ValueError) as error:
        raise FewvitError(f"The data must give (image, label) pairs: {error}") from error
    return examples


def _reachable(taskset: Any) -> list[int]:
    """List the images that a learn2learn Taskset can draw, which honours its label filters."""
    state, seen, idle = random.getstate(), set[int](), 0
    random.seed(0)  # learn2learn draws from the global generator.
    try:
        while idle < IDLE_TASKS and len(seen) < len(taskset.dataset):
            before = len(seen)
            seen.update(item.index for item in taskset.sample_task_description())
            idle = idle + 1 if len(seen) == before else 0
    finally:
        random.setstate(state)
    return sorted(seen)
