"""An image with its label, a scene with its boxes, and a data set of those."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from fewvit.datasets.problems import Cause, Grade, Problem, refusal, warnings_of, worst
from fewvit.errors import FewvitError
from fewvit.images.sources import Box, Crop, ImageLike

MAX_LABEL_LENGTH = 1000
MAX_DATA_LENGTH = 10_000  # Of a key or a value of a class's data.
# What pasting from the web leaves in a name: no-break spaces, and marks of no width.
UNSEEN = str.maketrans(
    "\xa0\u2007\u202f", "   ", "\0\xad\u200b\u200e\u200f\u202a\u202c\u2060\ufeff"
)
MERGED = Cause("class", "whose spellings print alike", "", Grade.REMARK, "Joining")


@dataclass(frozen=True, slots=True)
class Example:
    image: ImageLike
    label: str
    group: str | None = None  # Images of one group, such as one object, stay on one side.
    hash: str = ""  # Of its image, once that has been read.
    pixels: str = ""  # The hash of what that shows, if it was decoded.


class Scene(NamedTuple):
    """An image, and the objects in it."""

    file: ImageLike
    boxes: list[Box]
    labels: list[str]
    group: str | None = None


@dataclass
class Dataset:
    """Examples, how they were read, and what is wrong with the rest."""

    examples: list[Example]
    layout: str  # In a user's words, such as "one folder per class".
    problems: list[Problem] = field(default_factory=list)
    backgrounds: list[Path] = field(default_factory=list)  # Scenes that hold no object.
    crowds: list[Example] = field(default_factory=list)  # Boxes marked so, or as difficult.
    names: list[str] = field(default_factory=list)  # Of classes with no image, under `--names`.

    @property
    def is_wrong(self) -> bool:
        """Whether a command would stop, unless it is to skip bad files."""
        return worst(self.problems) > Grade.REMARK

    def warnings(self) -> list[str]:
        """Say what skipping the bad files leaves out. Raise if that would not help."""
        if worst(self.problems) is Grade.FATAL:
            raise refusal(self.problems)
        return warnings_of(self.problems)

    @property
    def has_boxes(self) -> bool:
        return any(isinstance(example.image, Crop) for example in self.examples)

    @property
    def scenes(self) -> list[Scene]:
        return scenes_of(self.examples, self.backgrounds)


def scenes_of(examples: Iterable[Example], backgrounds: Iterable[Path] = ()) -> list[Scene]:
    scenes: dict[Path, Scene] = {}
    for example in examples:
        if isinstance(crop := example.image, Crop):
            scene = scenes.setdefault(crop.file, Scene(crop.file, [], [], example.group))
            scene.boxes.append(crop.box)
            scene.labels.append(example.label)
    return sorted(({file: Scene(file, [], []) for file in backgrounds} | scenes).values())


def clean_label(label: object) -> str:
    """Return a label's one spelling: composed, and with nothing in it that does not show."""
    text = unicodedata.normalize("NFC", str(plain_label(label)).translate(UNSEEN)).strip()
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


def merged_spellings(spellings: Iterable[str]) -> list[Problem]:
    """Remark on the names that differ as they are written, and are one label once cleaned."""
    by_label = defaultdict(list)
    for spelling in sorted(set(spellings)):
        by_label[clean_label(spelling)].append(ascii(spelling))
    return [Problem(MERGED, " and ".join(each)) for each in by_label.values() if len(each) > 1]


def similar_names(labels: Iterable[str]) -> list[list[str]]:
    """Group the labels that differ only by case, spacing, width or invisible characters."""
    by_look = defaultdict(list)
    for label in labels:
        plain = re.sub(r"[\s_-]|\.\Z", "", unicodedata.normalize("NFKC", label))
        by_look["".join(filter(str.isprintable, plain)).casefold()].append(label)
    return [alike for alike in by_look.values() if len(alike) > 1]


def leaf(label: str) -> str:
    return label.rpartition("/")[2]


def shared_labels(labels: Iterable[str], others: Iterable[str]) -> list[str]:
    """Match `Avocado` with `base/Avocado`, but not `Greek/01` with `Latin/01`."""
    whole = set(others)
    either = whole | set(map(leaf, whole))
    return sorted({label for label in labels if label in either or leaf(label) in whole})
