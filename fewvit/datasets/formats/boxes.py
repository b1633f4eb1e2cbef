"""Boxes as label files write them -> pixels."""

import math
import re
from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

from fewvit.images.sources import Box

Frame = tuple[float, float]  # The width and height that coordinates refer to.
FRACTIONS = (1.0, 1.0)
SAME_SHAPE = 0.03  # How far two aspect ratios may differ, after a resize has rounded them.


class Style(Enum):
    CORNERS = "left, top, right and bottom"
    CORNER_AND_SIZE = "left, top, width and height"
    CENTRE_AND_SIZE = "centre, width and height"


class Region(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float
    frame: Frame | None = None  # None for the picture's own pixels.

    def in_pixels(self, width: int, height: int) -> Box:
        """Scale it to a picture, and trim it to that."""
        frame = self.frame or (width, height)
        across, down = width / frame[0], height / frame[1]
        if frame != FRACTIONS and not math.isclose(across, down, rel_tol=SAME_SHAPE):
            raise ValueError(
                f"its box is for a picture of {frame[0]:g} x {frame[1]:g}, but the upright image "
                f"is {width} x {height}."
            )
        left, right = (round(min(max(x * across, 0), width)) for x in (self.left, self.right))
        top, bottom = (round(min(max(y * down, 0), height)) for y in (self.top, self.bottom))
        if left >= right or top >= bottom:
            raise ValueError(f"its box holds no pixel of the image, which is {width} x {height}.")
        return Box(left, top, right, bottom)


def numbers_of(values: Any, where: str) -> list[float]:
    """Read a box's four numbers, from a list or from text such as "[8, 8, 32, 32]"."""
    parts = re.findall(r"[^\s,;()\[\]]+", values) if isinstance(values, str) else values
    try:
        numbers = [float(part.replace(",", ".")) for part in parts]
    except (AttributeError, TypeError, ValueError):
        numbers = []
    if len(numbers) != 4 or not all(map(math.isfinite, numbers)):
        raise ValueError(f"{where} has the box {str(values)[:80]}, which is not four numbers.")
    return numbers


def region_of(numbers: Sequence[float], style: Style, frame: Frame | None = None) -> Region:
    x, y, third, fourth = numbers
    if style is Style.CORNERS:
        return Region(x, y, third, fourth, frame)
    if style is Style.CENTRE_AND_SIZE:
        x, y = x - third / 2, y - fourth / 2
    return Region(x, y, x + third, y + fourth, frame)


def frame_of(width: Any, height: Any) -> Frame | None:
    """Many tools write no size, or zeros."""
    try:
        frame = float(width), float(height)
    except (TypeError, ValueError):
        return None
    return frame if all(1 < side < math.inf for side in frame) else None
