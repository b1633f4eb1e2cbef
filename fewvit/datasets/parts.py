"""Good and faulty parts, for an index that inspects. MVTec AD's folders hold both, with masks."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from fewvit.datasets.archives import unzipped
from fewvit.datasets.examples import Dataset, clean_label
from fewvit.datasets.folder_names import Split, is_container
from fewvit.datasets.paths import absolute
from fewvit.datasets.reading import Data, load_class, load_data, load_strangers
from fewvit.errors import log, plural
from fewvit.images.sources import path_of

GOOD = "good"


def load_parts(
    data: Data | None,
    unknown: Data | None,
    label_column: str | None,
    splits: tuple[Split, ...],
    labels: Collection[str],
    warily: bool = False,
) -> tuple[Dataset, Dataset]:
    """Return the good ones under the index's `labels`, and the faulty ones under none.

    Data of one class is of an index's only class, whatever its name. `warily`, that takes a sign
    that they are not the faulty ones.
    """
    good, faulty = Dataset([], "nothing"), load_strangers(unknown, label_column)
    if kinds := _kinds_in(data, labels):
        folder, *faults = kinds
        others = plural(len(faults), "folder")
        log.info(f"Taking {folder} for good parts, and {others} beside it for faulty ones.")
        product = clean_label(absolute(folder).parents[1].name)
        good = load_class(product if product in labels else GOOD, folder)
        more = load_strangers(faults, None)
        faulty = Dataset(faulty.examples + more.examples, "", faulty.problems + more.problems)
    elif data is not None:
        good = load_data(data, label_column, splits)
    if len(labels) == len(names := {example.label for example in good.examples}) == 1:
        (name,), (label,) = names, labels
        if not warily or faulty.examples or name.lower() == GOOD or is_container(name):
            good = _labelled(good, label)
    return good, _labelled(faulty, "")


def mask_of(image: str) -> Path | None:
    """Find ground_truth/KIND/NAME_mask.png, for test/KIND/NAME.png."""
    file = absolute(image)
    folder = file.parent.parent.parent / "ground_truth" / file.parent.name
    masks = (folder / f"{file.stem}{end}.png" for end in ("_mask", ""))
    return next(filter(Path.is_file, masks), None)


def _kinds_in(data: Data | None, labels: Collection[str]) -> list[Path]:
    """Return the folder `good`, and then those beside it, unless they are classes."""
    if not (path := path_of(unzipped(data))):
        return []
    for folder in (Path(path) / "test", Path(path)):
        if (folder / GOOD).is_dir():
            others = sorted(f for f in folder.glob("[!.]*") if f.is_dir() and f.name != GOOD)
            are_faults = others and not any(clean_label(f.name) in labels for f in others)
            return [folder / GOOD, *others] if are_faults else []
    return []


def _labelled(dataset: Dataset, label: str) -> Dataset:
    return replace(dataset, examples=[replace(each, label=label) for each in dataset.examples])
