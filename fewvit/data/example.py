"""An image with its label."""

import io
import math
import os
import unicodedata
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import IO, Any, NamedTuple

from fewvit.errors import FewvitError

MAX_LABEL_LENGTH = 1000
MAX_DATA_LENGTH = 10_000  # Of a key or a value of a class's data.
ImageLike = Any  # A path, an open file, its bytes, a PIL image, a NumPy array or a torch tensor.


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


class Box(NamedTuple):
    """Pixels of the upright picture. The right and bottom edges lie just outside it."""

    left: int
    top: int
    right: int
    bottom: int

    @classmethod
    def parse(cls, text: str) -> "Box":
        return cls(*map(int, text.split(",")))

    def __str__(self) -> str:
        return ",".join(map(str, self))


class Crop(NamedTuple):
    """A part of an image file, which counts as a photo of its own."""

    file: Path
    box: Box


def cropped(file: Path, box: str) -> Path | Crop:
    """The reverse of `path_of` and `box_of`."""
    return Crop(file, Box.parse(box)) if box else file


def box_of(image: ImageLike) -> str:
    return str(image.box) if isinstance(image, Crop) else ""


class FileContent(bytes):
    """What an open file held. Its name is only a caption: no file of that name need exist here."""

    name: str | None = None


def content_of(file: IO[bytes]) -> FileContent:
    name = getattr(file, "name", None)
    try:
        content = FileContent(file.read())
    except (OSError, TypeError, ValueError) as error:
        raise FewvitError(
            f'Cannot read {name or "the file"}: {error}. Open it with mode "rb".'
        ) from None
    if not content and isinstance(file, io.IOBase) and file.seekable() and file.tell():
        raise FewvitError(f"{name or 'The file'} is at its end. Call seek(0) on it first.")
    content.name = name if isinstance(name, str) else None
    return content


def caption_of(image: ImageLike) -> str | None:
    """Return what to call an image: its path, or the name of the file that it was read from."""
    if isinstance(image, Crop):
        return f"{image.file} (box {image.box})"
    return image.name if isinstance(image, FileContent) else path_of(image)


def path_of(image: ImageLike) -> str | None:
    file = image.file if isinstance(image, Crop) else image
    return str(os.fspath(file)) if isinstance(file, str | os.PathLike) else None


def printable(text: str | Path) -> str:
    """Escape what a terminal would obey or choke on, so that a label is shown as text."""
    unsafe = ("Cc", "Cs", "Zl", "Zp")
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) in unsafe else c for c in os.fspath(text)
    )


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
