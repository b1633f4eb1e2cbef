"""Folders of images."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import IO, cast

import numpy as np
from PIL import Image

from fewvit.data.example import Example, ImageLike, clean_label, content_of, path_of
from fewvit.errors import FewvitError, complain, listing, log, plural

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp"}
    | {".avif", ".heic", ".heif", ".jp2", ".ppm", ".pgm", ".pbm"}
)
CLUTTER = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"})
TEST_FOLDERS = frozenset({"test", "val", "valid", "validation"})


def walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[tuple[Path, list[Path]]]:
    """Yield each folder that holds images, and each empty end of the tree, with its images."""
    above |= {folder.resolve()}
    try:
        with os.scandir(folder) as entries:
            names = sorted(e.name for e in entries if e.name[0] != "." and e.name not in CLUTTER)
    except OSError as error:
        raise FewvitError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    folders, images = [], []
    for path in (folder / name for name in names):
        if path.is_dir():
            # A link to a folder above would loop, or pull in the other classes.
            target = path.resolve()
            if not any(parent.is_relative_to(target) for parent in above):
                folders.append(path)
        elif path.suffix.lower() in SUFFIXES:
            images.append(path)
    if images or not folders:
        yield folder, images
    for child in folders:
        yield from walk(child, above)


def read_folders(root: Path, strict: bool) -> tuple[list[Example], list[str]]:
    """Return the examples, and the names of the empty classes."""
    examples: list[Example] = []
    empty: list[str] = []
    loose: list[Path] = []
    for folder, images in walk(root):
        if folder == root:
            loose = images
        elif images:
            label = clean_label(folder.relative_to(root).as_posix())
            examples += [Example(image, label) for image in images]
        else:
            empty.append(folder.relative_to(root).as_posix())
    if loose and not examples:
        log.warning(f"{root} has no class folders, so its images are one class, named after it.")
        examples = [Example(image, clean_label(root.resolve().name)) for image in loose]
    elif loose:
        complain(
            f"Leaving out {plural(len(loose), 'loose image')} beside the class folders of {root}: "
            f"{listing([path.name for path in loose], 5)}. Move each into a class folder.",
            strict,
        )
    if empty and examples:
        complain(f"Leaving out empty classes, which hold no images: {listing(empty)}.", strict)
    tops = Counter(e.label.partition("/")[0].lower() for e in examples if "/" in e.label)
    if "train" in tops and TEST_FOLDERS & tops.keys():
        complain(
            f"{root} holds train and test folders. They are read as separate classes, such as "
            f"{examples[0].label!r}; you probably want {root / 'train'}.",
            strict,
        )
    return examples, empty


def gather(images: ImageLike | Iterable[ImageLike]) -> list[ImageLike]:
    """List one image, a folder's images, or several of either."""
    return list(stream(images))


def stream(images: ImageLike | Iterable[ImageLike]) -> Iterable[ImageLike]:
    """As `gather`, but a generator is read only as its images are needed."""
    if (path := path_of(images)) is not None:
        if not Path(path).is_dir():
            return [images]
        if found := [image for _, inside in walk(Path(path)) for image in inside]:
            return found
        raise FewvitError(f"The folder {path} holds no images.")
    if hasattr(images, "read"):
        return [content_of(cast(IO[bytes], images))]
    is_one = isinstance(images, bytes) or not isinstance(images, Iterable)
    if is_one or getattr(images, "ndim", 4) != 4:
        return [images]
    each = chain.from_iterable(map(stream, images))
    if isinstance(images, list | tuple | set | np.ndarray):
        return list(each)
    return map(_copied, each)


def _copied(image: ImageLike) -> ImageLike:
    """A generator may refill or close what it yielded, while that image is still in the queue."""
    if isinstance(image, np.ndarray | Image.Image):
        with suppress(Exception):  # Decoders raise many kinds. Its own answer will say which.
            return image.copy()
    return image.clone() if hasattr(image, "clone") else image
