"""Whatever a caller gives as images -> one image after another."""

import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import IO, cast

import numpy as np
from PIL import Image

from fewvit.data.example import ImageLike, content_of, path_of
from fewvit.data.tree import walk
from fewvit.errors import FewvitError, complain

Images = ImageLike | Iterable[ImageLike]  # One image, a folder, or several of either.


def gather(images: Images, strict: bool = False) -> list[ImageLike]:
    return list(stream(images, strict))


def stream(images: Images, strict: bool = False) -> Iterable[ImageLike]:
    """As `gather`, but a generator is read only as its images are needed."""
    if (path := path_of(images)) is not None:
        return _images_in(Path(path), strict) if os.path.isdir(path) else [images]  # noqa: PTH112
    if not _is_several(images):
        return [settled(images, copy=False)]
    if isinstance(images, np.ndarray) and images.dtype.kind in "UO":
        images = images.ravel()
    each = chain.from_iterable(stream(part, strict) for part in images)
    if isinstance(images, list | tuple | set | np.ndarray):
        return list(each)
    return map(settled, each)


def only_image(images: Images, function: str, advice: str = "") -> ImageLike:
    if len(found := gather(images)) != 1:
        raise FewvitError(f"{function} takes one image, not {len(found):,}.{advice}")
    return found[0]


def settled(image: ImageLike, copy: bool = True) -> ImageLike:
    """Read an open file now. `copy` pixels too, since a generator may refill or close them."""
    if hasattr(image, "read"):
        return content_of(cast(IO[bytes], image))
    is_buffer = isinstance(image, np.ndarray) and image.ndim == 1 and image.dtype == np.uint8
    if is_buffer or isinstance(image, bytearray | memoryview):  # An encoded file.
        return bytes(image)
    if copy and isinstance(image, np.ndarray | Image.Image):
        with suppress(Exception):  # Decoders raise many kinds. Its own answer will say which.
            return image.copy()
    return image.clone() if copy and hasattr(image, "clone") else image


def _is_several(images: Images) -> bool:
    is_file = hasattr(images, "read") or isinstance(images, bytes | bytearray | memoryview)
    if is_file or not isinstance(images, Iterable):
        return False
    if isinstance(images, np.ndarray) and images.dtype.kind in "UO":
        return True
    is_pandas_column = hasattr(images, "iloc") and getattr(images, "ndim", 0) == 1
    return is_pandas_column or getattr(images, "ndim", 4) == 4


def _images_in(folder: Path, strict: bool) -> list[Path]:
    tree = walk(folder)
    for remark in tree.remarks:
        complain(remark, strict)
    if not (images := tree.images):
        raise FewvitError(f"The folder {folder} holds no images.")
    return images
