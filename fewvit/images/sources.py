"""The forms in which a caller gives an image."""

import io
import os
from pathlib import Path
from typing import IO, Any, NamedTuple

from fewvit.errors import FewvitError

ImageLike = Any  # A path, an open file, its bytes, a PIL image, a NumPy array or a torch tensor.


class Box(NamedTuple):
    """Pixels of the upright picture. The right and bottom edges lie just outside it."""

    left: int
    top: int
    right: int
    bottom: int

    @classmethod
    def parse(cls, text: str) -> "Box":
        return cls(*map(int, text.split(",")))

    @property
    def size(self) -> tuple[int, int]:
        return self.right - self.left, self.bottom - self.top

    def placed(self, size: tuple[int, int], frame: "Box") -> "Box":
        """Return where it lies, once its picture of this size is stretched over the `frame`."""
        across, down = (new / old for new, old in zip(frame.size, size, strict=True))
        left, top = frame.left + int(self.left * across), frame.top + int(self.top * down)
        right, bottom = (
            frame.left + round(self.right * across),
            frame.top + round(self.bottom * down),
        )
        return Box(left, top, max(left + 1, right), max(top + 1, bottom))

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
        return f"{caption_of(image.file) or 'a scene'} (box {image.box})"
    return image.name if isinstance(image, FileContent) else path_of(image)


def path_of(image: ImageLike) -> str | None:
    file = image.file if isinstance(image, Crop) else image
    return str(os.fspath(file)) if isinstance(file, str | os.PathLike) else None
