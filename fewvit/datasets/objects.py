"""Data that is a Python object -> examples."""

import random
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fewvit.datasets.examples import Dataset, Example, clean_label, merged_spellings, plain_label
from fewvit.datasets.formats.columns import image_columns, likely_labels, named_column, only_label
from fewvit.datasets.formats.reading import read_labels
from fewvit.datasets.formats.source import Request, Source
from fewvit.datasets.inputs import gather
from fewvit.datasets.problems import Problem
from fewvit.errors import FewvitError, listing
from fewvit.images.decoding import settled
from fewvit.images.sources import ImageLike

IDLE_TASKS = 300

Pair = tuple[ImageLike, Any]  # An image and its label.


def read_object(data: Any, request: Request) -> Dataset:
    if hasattr(data, "itertuples"):
        return _from_frame(data, request)
    problems: list[Problem] = []
    if hasattr(data, "indices") and hasattr(getattr(data, "dataset", None), "column_names"):
        data = data.dataset.select(data.indices)  # A torch Subset of a Hugging Face data set.
    if hasattr(data, "column_names"):
        pairs, layout = _from_columns(data, request.label_column)
    elif isinstance(data, Mapping):
        layout = "a mapping of labels to images"
        pairs = ((one, label) for label in data for one in gather(data[label], problems.extend))
    else:
        pairs, layout = _from_items(data), "pairs of image and label"
    examples: list[Example] = []
    spellings: dict[Any, set[str]] = {}
    try:
        for image, given in pairs:
            label = plain_label(given)
            examples.append(Example(image, clean_label(label)))
            spellings.setdefault(label, set()).add(str(label))
    except FewvitError as error:
        raise FewvitError(f"At item {len(examples):,} of the data: {error}") from None
    except (TypeError, ValueError, LookupError) as error:
        raise FewvitError(f"The data must give (image, label) pairs: {error}") from error
    for written in spellings.values():
        if len(written) > 1:
            raise FewvitError(
                f"The labels {' and '.join(sorted(written))} are equal, but would name different "
                "classes. Give all labels one type, such as int."
            )
    return Dataset(examples, layout, problems + merged_spellings(map(str, spellings)))


def _from_items(data: Any) -> Iterator[Pair]:
    numbers: Iterable[int]
    if hasattr(data, "sample_task_description"):  # A learn2learn Taskset.
        numbers, data = _reachable(data), data.dataset
    elif hasattr(data, "__len__") and hasattr(data, "__getitem__"):
        numbers = range(len(data))
    else:
        yield from (_named(item, getattr(data, "classes", None), copy=True) for item in data)
        return
    copy = not isinstance(data, list | tuple)
    yield from (_named(data[number], _names_at(data, number), copy) for number in numbers)


def _names_at(data: Any, number: int) -> Any:
    """Return the class names of the torch data set that an item comes from, if it has any."""
    if hasattr(data, "classes"):
        return data.classes
    if hasattr(data, "indices") and hasattr(data, "dataset"):  # A Subset.
        return _names_at(data.dataset, int(data.indices[number]))
    if type(data).__name__ == "MetaDataset":  # learn2learn's. Its subclasses renumber.
        return _names_at(data.dataset, number)
    if hasattr(data, "cumulative_sizes"):  # A ConcatDataset.
        part = bisect_right(data.cumulative_sizes, number)
        return _names_at(data.datasets[part], number - [0, *data.cumulative_sizes][part])
    return None


def _named(item: Any, names: Any, copy: bool) -> Pair:
    if isinstance(item, Mapping | str):
        raise TypeError(f"it gives a {type(item).__name__}.")
    image, label = item
    label = plain_label(label)
    if names is not None and isinstance(label, int | float):
        known = names if isinstance(names, Mapping) else range(len(names))
        if label not in known:
            raise FewvitError(
                f"The label {label} is not the number of one of the data's {len(names):,} classes. "
                "Leave out images that have no class."
            )
        label = names[int(label)]
    return settled(image, copy), label


def _from_frame(frame: Any, request: Request) -> Dataset:
    """Read a pandas frame of paths as the label file that it would make in the working folder."""
    source = Source(Path("DataFrame.csv"))
    source.text = frame.to_csv(index=False)
    return read_labels(source, request).dataset


def _from_columns(data: Any, wanted: str | None) -> tuple[Iterator[Pair], str]:
    """Read a Hugging Face data set."""
    if isinstance(data, Mapping):
        raise FewvitError(f"The data holds the splits {listing(list(data))}. Give one of them.")
    features = getattr(data, "features", None) or {}
    header = data.column_names or []
    images = [name for name in header if type(features.get(name)).__name__ == "Image"]
    if len(images := images or image_columns(header)) != 1:
        raise FewvitError(f"The data must have one image column, and has: {listing(header)}.")
    classed = [name for name in header if hasattr(features.get(name), "names")]
    likely = classed or likely_labels([name for name in header if name not in images])
    try:
        label = named_column(header, wanted) if wanted else only_label(likely, header)
    except ValueError as error:
        raise FewvitError(f"Cannot read the data: {error}") from None
    names = getattr(features.get(label), "names", None)
    pairs = (_named((_decodable(row[images[0]]), row[label]), names, copy=False) for row in data)
    return pairs, f"a table, labelled by its column {label!r}"


def _decodable(image: Any) -> ImageLike:
    """Hugging Face gives an image that it has not decoded as its `bytes` and its `path`."""
    return image["bytes"] or image["path"] if isinstance(image, Mapping) else image


def _reachable(taskset: Any) -> Sequence[int]:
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
