"""Whatever a caller gives as images -> one image after another."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from fewvit.datasets.problems import Problem, judge
from fewvit.datasets.tree import walk
from fewvit.errors import FewvitError
from fewvit.images.decoding import settled
from fewvit.images.sources import ImageLike, path_of

Images = ImageLike | Iterable[ImageLike]  # One image, a folder, or several of either.
Report = Callable[[Sequence[Problem]], None]  # It is told what a folder has besides its images.
WARN: Report = partial(judge, strict=False)


def gather(images: Images, report: Report = WARN) -> list[ImageLike]:
    return list(stream(images, report))


def stream(images: Images, report: Report = WARN) -> Iterable[ImageLike]:
    """As `gather`, but a generator is read only as its images are needed."""
    if (path := path_of(images)) is not None:
        return _images_in(Path(path), report) if os.path.isdir(path) else [images]  # noqa: PTH112
    if not _is_several(images):
        return [settled(images, copy=False)]
    if isinstance(images, np.ndarray) and images.dtype.kind in "UO":
        images = images.ravel()
    each = chain.from_iterable(stream(part, report) for part in images)
    if isinstance(images, list | tuple | set | np.ndarray):
        return list(each)
    return map(settled, each)


def only_image(images: Images, function: str, advice: str = "") -> ImageLike:
    if len(found := gather(images)) != 1:
        raise FewvitError(f"{function} takes one image, not {len(found):,}.{advice}")
    return found[0]


def _is_several(images: Images) -> bool:
    is_file = hasattr(images, "read") or isinstance(images, bytes | bytearray | memoryview)
    if is_file or not isinstance(images, Iterable):
        return False
    if isinstance(images, np.ndarray) and images.dtype.kind in "UO":
        return True
    is_pandas_column = hasattr(images, "iloc") and getattr(images, "ndim", 0) == 1
    return is_pandas_column or getattr(images, "ndim", 4) == 4


def _images_in(folder: Path, report: Report) -> list[Path]:
    tree = walk(folder)
    if not (images := tree.images):
        WARN(tree.problems)
        raise FewvitError(f"The folder {folder} holds no images.")
    report(tree.problems)
    return images
