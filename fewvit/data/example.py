"""An image with its label."""

import os
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fewvit.errors import FewvitError

MAX_LABEL_LENGTH = 1000
ImageLike = Any  # A path, a PIL image, a NumPy array or a torch tensor.


@dataclass(frozen=True, slots=True)
class Example:
    image: ImageLike
    label: str
    group: str | None = None  # Images of one group, such as one object, stay on one side.


def path_of(image: ImageLike) -> str | None:
    return os.fspath(image) if isinstance(image, str | os.PathLike) else None


def printable(text: str | Path) -> str:
    """Escape what a terminal would obey or choke on, so that a label is shown as text."""
    unsafe = ("Cc", "Cs", "Zl", "Zp")
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) in unsafe else c for c in os.fspath(text)
    )


def clean_label(label: str) -> str:
    """Return a label's one spelling: composed, and without padding."""
    text = unicodedata.normalize("NFC", label).strip()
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
