"""DATA, in any of its forms -> a data set, with its problems."""

import os
from collections import Counter
from collections.abc import Container
from pathlib import Path
from typing import Any

from fewvit.datasets.archives import Unpacked, unzipped
from fewvit.datasets.discovery import NO_COLUMN, read_folder
from fewvit.datasets.examples import Dataset, Example, similar_names
from fewvit.datasets.folder_names import Split, is_container
from fewvit.datasets.folders import CLASS_FOLDERS, ONE_FOLDER
from fewvit.datasets.formats import class_names, yolo
from fewvit.datasets.formats.reading import explaining, read_labels
from fewvit.datasets.formats.source import SUFFIXES, YAML_SUFFIXES, Request, Source
from fewvit.datasets.inputs import Images, gather
from fewvit.datasets.names import listed_names, may_label_images, with_empty_classes
from fewvit.datasets.objects import read_object
from fewvit.datasets.problems import Grade, Problem, judge, refusal, worst
from fewvit.datasets.vetting import examine, vetted, with_sound_backgrounds
from fewvit.errors import FewvitError, listing, log, plural
from fewvit.images.sources import path_of

# A folder, zip or label file, {label: images}, (image, label) pairs, or another library's data set.
Data = Any
TRAINING: tuple[Split, ...] = ("train",)
VALIDATION: tuple[Split, ...] = ("val", "test")
TESTING: tuple[Split, ...] = ("test", "val")
CLASSES_NAMED = 4
LONGEST_SYMBOL = 2  # Characters. Such labels as a and A are meant to differ.
MOST_UNLABELLED = 20_000
MOST_IN_VAIN = 5000  # Images that are still examined when the command is sure to stop.


def load_data(
    data: Data,
    label_column: str | None = None,
    splits: tuple[Split, ...] = TRAINING,
    known: Container[str] = (),
) -> Dataset:
    """Read the labels, and then the images but for those whose hash is `known`."""
    return _sound(read(data, label_column, splits), path_of(data) or "the data", known)


def load_classes(data: Data, label_column: str | None, by_name: bool) -> Dataset:
    """As `load_data`. `by_name`, DATA may have empty classes, or be a list of names."""
    name = path_of(data) or "the data"
    try:
        return _sound(read(data, label_column, keep_empty=by_name), name)
    except FewvitError as error:
        if not (names := listed_names(data)):
            raise
        if may_label_images(data, names):
            remedy = "If its lines are class names, give them as a JSON list, with --names."
            raise FewvitError(f"{error}\n{remedy}") from None
        if not by_name:
            raise FewvitError(f"{error}\nIs {name} a list of class names? Add --names.") from None
    log.info(f"Read {name} as a list of {plural(len(names), 'name')} ({listing(names, 4)}).")
    return Dataset([], "a list of names", names=names)


def load_unlabelled(images: Images) -> Dataset:
    """Load a pile. Whatever its folders are called, they say nothing."""
    problems: list[Problem] = []
    if (path := path_of(images := unzipped(images))) and not os.path.exists(path):  # noqa: PTH110
        raise FewvitError(f"There is no folder of unlabelled photos {path}.")
    require_small_pile(len(found := gather(images, problems.extend)))
    pile = Dataset([Example(image, "") for image in found], "unlabelled photos", problems)
    return vetted(pile, examine(found), has_classes=False)


def require_small_pile(photos: int) -> None:
    if photos > MOST_UNLABELLED:
        raise FewvitError(
            f"An index takes up to {MOST_UNLABELLED:,} unlabelled photos, not {photos:,}. Give a "
            "random part of them."
        )


def _sound(found: Dataset, name: str, known: Container[str] = ()) -> Dataset:
    if worst(found.problems) is Grade.FATAL and len(found.examples) > MOST_IN_VAIN:
        return found
    found = vetted(found, examine([example.image for example in found.examples], known))
    _require_examples(found, name)
    return with_sound_backgrounds(found, known)


def accepted(found: Dataset, strict: bool) -> list[Example]:
    judge(found.problems, strict)
    return found.examples


def load_class(label: str, images: Images) -> Dataset:
    problems: list[Problem] = []
    if not (examples := [Example(image, label) for image in gather(images, problems.extend)]):
        raise FewvitError(f"There are no images to add to {label!r}.")
    return _sound(Dataset(examples, "one class", problems), f"those for {label!r}")


def load_strangers(data: Data | None, label_column: str | None) -> Dataset:
    """Load images of no enrolled class. They need no labels, so a flat folder or a list will do."""
    if data is None:
        return Dataset([], "nothing")
    if (path := path_of(data)) and Path(path).is_dir():
        found = read_folder(Path(path), Request(label_column, TESTING), needs_labels=False)
        if not found.layout.startswith((CLASS_FOLDERS, ONE_FOLDER)):
            _announce(path, found)
            return _sound(found, path)
    elif not isinstance(data, list) or any(isinstance(item, tuple) for item in data):
        return load_data(data, label_column, TESTING)
    problems: list[Problem] = []
    images = gather(data, problems.extend)
    log.info(f"Read {path or 'the list'} as {plural(len(images), 'image')} of other classes.")
    examples = [Example(image, Path(path_of(image) or "").parent.name) for image in images]
    return vetted(Dataset(examples, "strangers", problems), examine(images), has_classes=False)


def read(
    data: Data,
    label_column: str | None = None,
    splits: tuple[Split, ...] = TRAINING,
    keep_empty: bool = False,
) -> Dataset:
    """Read the labels alone, and say how. To `keep_empty` classes makes them the `names`."""
    if not isinstance(label_column, str | None):
        raise FewvitError(f"--label-column takes a name, not {label_column!r}.")
    name, data = path_of(data), unzipped(data)
    path, fence = path_of(data), data.top if isinstance(data, Unpacked) else None
    request = Request(label_column, splits, fence)
    found = read_object(data, request) if path is None else _read_path(Path(path), request)
    found = with_empty_classes(found, data) if keep_empty else found
    _announce(name or "the data", found)
    labels = {example.label for example in found.examples}
    if path and len(labels) == 1 and is_container(*labels):
        log.warning(f"{name} has no class folders or label file, so its images are one class.")
    if alike := similar_names(sorted(label for label in labels if len(label) > LONGEST_SYMBOL)):
        pairs = listing([" and ".join(map(repr, names)) for names in alike], 5, "; ")
        log.warning(f"These classes are apart, but their names are nearly the same: {pairs}.")
    if label_column not in (None, NO_COLUMN) and found.layout in (ONE_FOLDER, CLASS_FOLDERS):
        log.warning(f"--label-column does not apply to {name}, which has no label file.")
    return found


def _require_examples(found: Dataset, name: str) -> None:
    if not (found.examples or found.names):
        causes = str(refusal(found.problems, may_skip=False))
        advice = f"\n{causes}" if causes else " Put each class's photos in a folder of its own."
        raise FewvitError(f"There are no labelled images to use in {name}.{advice}")


def _read_path(path: Path, request: Request) -> Dataset:
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a long name)
        raise FewvitError(f"There is no folder or label file {path}.")
    if path.is_dir():
        return read_folder(path, request)
    if (source := Source(path)).suffix not in SUFFIXES:
        raise FewvitError(
            f"{path} is not a folder, a zip or a label file that fewvit reads "
            f"({listing(SUFFIXES)}). Unpack it, or save it as .xlsx or CSV."
        )
    if request.label_column == NO_COLUMN:
        request = request._replace(label_column=None)
    if source.suffix in YAML_SUFFIXES:
        with explaining(path):
            if source.yaml and (names := class_names.read(path)):
                return read_folder(yolo.root_of(source), request, names)
    return read_labels(source, request).dataset


def _announce(name: str, found: Dataset) -> None:
    _require_examples(found, name)
    if worst(found.problems) is Grade.FATAL:
        return
    sizes = Counter(example.label for example in found.examples)
    sizes.update(dict.fromkeys(found.names, 0))
    classes = listing([f"{label[:40]}: {size:,}" for label, size in sizes.items()], CLASSES_NAMED)
    count = plural(len(found.examples), "image")
    if scenes := found.scenes:
        count = f"{plural(len(found.examples), 'box')} from {plural(len(scenes), 'scene')}"
    log.info(
        f"Read {name} as {found.layout}: {count} in {plural(len(sizes), 'class')} ({classes})."
    )


def first_of_each(examples: list[Example], shots: int) -> list[Example]:
    seen: Counter[str] = Counter()
    kept = []
    for example in examples:
        seen[example.label] += 1
        if seen[example.label] <= shots:
            kept.append(example)
    return kept
