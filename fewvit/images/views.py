"""Other views of a photo, which show a head what may change while the class stays the same.

None mirrors or recolours it, since that can turn one class into another.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from PIL import Image

from fewvit.images.resizing import border_colour

LARGEST_SQUARE = 1024
USUAL_VIEWS = 3  # The others are for `--any-angle`.
QUARTER_TURNS = 3


def views_of(picture: Image.Image, count: int, at_least: int) -> list[Image.Image]:
    """A large picture is first shrunk, to sides of `at_least` pixels."""
    if not count:
        return []
    small = picture.reduce(max(1, min(picture.size) // at_least))
    return [view(small) for view in VIEWS[:count]]


def quarter_turns_of(pixels: np.ndarray) -> list[np.ndarray]:
    return [np.rot90(pixels, turns) for turns in range(1, 1 + QUARTER_TURNS)]


def _closer(picture: Image.Image) -> Image.Image:
    return _trimmed(picture, 0.15)


def _farther(picture: Image.Image) -> Image.Image:
    """The edges are drawn outwards to fill the frame."""
    across, down = (int(0.15 * side) for side in picture.size)
    margins = ((down, down), (across, across), (0, 0))
    return Image.fromarray(np.pad(np.asarray(picture), margins, "edge"))


def _tilted(picture: Image.Image) -> Image.Image:
    """It turns as a square, so that a wide picture keeps its ends. The trim hides the corners."""
    square = picture.resize(
        (min(max(picture.size), LARGEST_SQUARE),) * 2, Image.Resampling.BILINEAR
    )
    turned = _trimmed(square.rotate(12, Image.Resampling.BICUBIC), 0.08)
    return turned.resize(picture.size, Image.Resampling.BILINEAR)


def _turned(picture: Image.Image, degrees: int, whole: bool, on_black: bool) -> Image.Image:
    """The frame grows to hold the `whole` picture, or else only its longer side.

    The new corners take the edge's colour in some views and not in others, so a head ignores them.
    """
    fill = (0, 0, 0) if on_black else tuple(map(int, border_colour(picture)))
    picture = picture.reduce(-(-max(picture.size) // LARGEST_SQUARE))
    turned = picture.rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor=fill)
    across, down = (0 if whole else max(0, side - max(picture.size)) // 2 for side in turned.size)
    return turned.crop((across, down, turned.width - across, turned.height - down))


def _trimmed(picture: Image.Image, share: float) -> Image.Image:
    across, down = (int(share * side) for side in picture.size)
    return picture.crop((across, down, picture.width - across, picture.height - down))


# An index stores only how many it takes from the start, so add to the end and change none.
VIEWS: tuple[Callable[[Image.Image], Image.Image], ...] = (
    _closer,
    _farther,
    _tilted,
    partial(_turned, degrees=45, whole=False, on_black=False),
    partial(_turned, degrees=135, whole=True, on_black=True),
    partial(_turned, degrees=225, whole=True, on_black=False),
    partial(_turned, degrees=315, whole=False, on_black=True),
)
ANY_ANGLE_VIEWS = len(VIEWS) + QUARTER_TURNS
