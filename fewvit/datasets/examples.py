"""An image with its label, and what can be wrong with a list of those."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from fewvit.errors import FewvitError, complain, listing, plural
from fewvit.images.sources import ImageLike, caption_of

MAX_LABEL_LENGTH = 1000
MAX_DATA_LENGTH = 10_000  # Of a key or a value of a class's data.


@dataclass(frozen=True, slots=True)
class Example:
    image: ImageLike
    label: str
    group: str | None = None  # Images of one group, such as one object, stay on one side.


@dataclass
class Dataset:
    """Examples, and how they were read."""

    examples: list[Example]
    layout: str  # In a user's words, such as "one folder per class".
    remarks: list[str] = field(default_factory=list)  # What was left out or merged.
    empty: list[str] = field(default_factory=list)  # Class folders with no images.


def clean_label(label: object) -> str:
    """Return a label's one spelling: composed, and without padding."""
    text = unicodedata.normalize("NFC", str(plain_label(label))).strip()
    if not text:
        raise FewvitError("A label is empty. Give every class a name.")
    if len(text) > MAX_LABEL_LENGTH:
        raise FewvitError(
            f"The label {text[:30]!r}... is longer than the limit of "
            f"{MAX_LABEL_LENGTH:,} characters."
        )
    try:
        text.encode()
    except UnicodeEncodeError:
        raise FewvitError(f"The label {text!a} is not valid Unicode. Rename it.") from None
    return text


def plain_label(label: Any) -> Any:
    """Take a label out of its array or tensor, and refuse what names no single class."""
    if isinstance(label, str):
        return label
    if hasattr(label, "item") and math.prod(getattr(label, "shape", ())) == 1:
        label = label.item()
    if isinstance(label, bytes):
        return label.decode(errors="surrogateescape")
    is_missing = label is None or type(label).__name__ in ("NAType", "NaTType")  # Of pandas.
    if is_missing or (isinstance(label, float) and not math.isfinite(label)):
        raise FewvitError(f"A label is {label}. Give every image a class, or leave it out.")
    is_numbers = isinstance(label, tuple) and all(isinstance(part, Real) for part in label)
    if is_numbers or isinstance(label, list | Set | Mapping) or len(getattr(label, "shape", ())):
        raise FewvitError(
            f"The label {' '.join(str(label).split())[:60]} holds several values. Give each image "
            "one name or number. For one-hot labels, take the argmax."
        )
    return label


def clean_data(data: Mapping[str, str]) -> dict[str, str]:
    """Check a class's data. Values stay exactly as they are."""
    if not isinstance(data, Mapping):
        raise FewvitError(f'Give the data as a mapping such as {{"sku": "007"}}, not {data!r}.')
    for key, value in data.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise FewvitError(f"A class's data is text, and {key!r}: {value!r} is not. Use str().")
        if not key.strip():
            raise FewvitError(f"The value {value!r} has no key. Give KEY=VALUE.")
        if max(len(key), len(value)) > MAX_DATA_LENGTH:
            raise FewvitError(f"{key[:30]!r} is over the limit of {MAX_DATA_LENGTH:,} characters.")
        if any(unicodedata.category(character) == "Cs" for character in key + value):
            raise FewvitError(f"{key!a}: {value!a} is not valid Unicode.")
    return {unicodedata.normalize("NFC", key).strip(): value for key, value in data.items()}


def merged_spellings(spellings: Iterable[str]) -> list[str]:
    """Remark on the names that differ as they are written, and are one label once cleaned."""
    by_label = defaultdict(list)
    for spelling in sorted(set(spellings)):
        by_label[clean_label(spelling)].append(ascii(spelling))
    return [
        f"Reading {' and '.join(written)} as one class, since they differ only in outer spaces or "
        "in how accents are stored. Spell them alike, or rename one."
        for written in by_label.values()
        if len(written) > 1
    ]


def similar_names(labels: Iterable[str]) -> list[list[str]]:
    """Group the labels that differ only by case, spacing, width or invisible characters."""
    by_look = defaultdict(list)
    for label in labels:
        plain = re.sub(r"[\s_-]|\.\Z", "", unicodedata.normalize("NFKC", label))
        by_look["".join(filter(str.isprintable, plain)).casefold()].append(label)
    return [alike for alike in by_look.values() if len(alike) > 1]


def report_unreadable(examples: Sequence[Example], errors: dict[int, str], strict: bool) -> None:
    if not errors:
        return
    lines = [f"{_name(examples, i)}: {why}" for i, why in errors.items()]
    named = "\n  " + listing(lines, 1000, "\n  ")
    if len(errors) == len(examples):
        raise FewvitError(f"None of the images can be read:{named}")
    kept = {example.label for i, example in enumerate(examples) if i not in errors}
    lost = sorted({examples[i].label for i in errors} - kept - {""})
    classes = f", which leaves none for {listing(lost)}" if lost else ""
    complain(
        f"Cannot read:{named}\nSkipping {plural(len(errors), 'unreadable image')}{classes}.", strict
    )


def report_conflicts(examples: Sequence[Example], hashes: Mapping[int, str], strict: bool) -> None:
    """Name the photos that have two labels, under any file names."""
    firsts: dict[str, int] = {}
    lines: dict[str, str] = {}
    for number, content in hashes.items():
        first = firsts.setdefault(content, number)
        if examples[first].label != examples[number].label:
            both = (f"{_name(examples, i)} as {examples[i].label!r}" for i in (first, number))
            lines.setdefault(content, " and ".join(both))
    if lines:
        named = listing(list(lines.values()), 20, "\n  ")
        complain(
            f"Found {plural(len(lines), 'photo')} under two labels. Remove the wrong copy:"
            f"\n  {named}",
            strict,
        )


def _name(examples: Sequence[Example], number: int) -> str:
    return caption_of(examples[number].image) or f"image {number}"


def leaf(label: str) -> str:
    return label.rpartition("/")[2]


def shared_labels(labels: Iterable[str], others: Iterable[str]) -> list[str]:
    """Match `Avocado` with `base/Avocado`, but not `Greek/01` with `Latin/01`."""
    whole = set(others)
    either = whole | set(map(leaf, whole))
    return sorted({label for label in labels if label in either or leaf(label) in whole})
