"""An image with its label."""

import os
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from fewvit.errors import FewvitError

MAX_LABEL_LENGTH = 1000
MAX_DATA_LENGTH = 10_000  # Of a key or a value of a class's data.
ImageLike = Any  # A path, an open file, its bytes, a PIL image, a NumPy array or a torch tensor.


@dataclass(frozen=True, slots=True)
class Example:
    image: ImageLike
    label: str
    group: str | None = None  # Images of one group, such as one object, stay on one side.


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
    content.name = name if isinstance(name, str) else None
    return content


def caption_of(image: ImageLike) -> str | None:
    """Return what to call an image: its path, or the name of the file that it was read from."""
    return image.name if isinstance(image, FileContent) else path_of(image)


def path_of(image: ImageLike) -> str | None:
    return os.fspath(image) if isinstance(image, str | os.PathLike) else None


def printable(text: str | Path) -> str:
    """Escape what a terminal would obey or choke on, so that a label is shown as text."""
    unsafe = ("Cc", "Cs", "Zl", "Zp")
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) in unsafe else c for c in os.fspath(text)
    )


def clean_label(label: object) -> str:
    """Return a label's one spelling: composed, and without padding."""
    text = unicodedata.normalize("NFC", str(label)).strip()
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
