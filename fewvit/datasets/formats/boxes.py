"""Boxes as label files write them -> pixels."""

import math
import re
from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

from fewvit.images.sources import Box

Frame = tuple[float, float]  # The width and height that coordinates refer to.
FRACTIONS = (1.0, 1.0)
LARGEST_FRACTION = 1.5  # A box may reach over the edge.
HUGE = 1e9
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
    turn: float = 0  # Degrees clockwise, about its centre,
    turns_about_corner: bool = False  # or about its top left corner.
    is_round: bool = False  # It is the ellipse within these edges.

    def in_pixels(self, width: int, height: int) -> Box | None:
        """Return the upright box around it, within a picture. One with no area gives None."""
        frame = self.frame or (width, height)
        across, down = width / frame[0], height / frame[1]
        if frame != FRACTIONS and not math.isclose(across, down, rel_tol=SAME_SHAPE):
            raise ValueError(
                f"its box is for a picture of {frame[0]:g} x {frame[1]:g}, but the upright image "
                f"is {width} x {height}. It may have been cut since, or turned by its EXIF data."
            )
        left, top, right, bottom = self._hull(across, down)
        if left > width or top > height or min(right, bottom, right - left, bottom - top) < 0:
            raise ValueError(f"its box holds no pixel of the image, which is {width} x {height}.")
        left, right = (round(min(max(x, 0), width)) for x in (left, right))
        top, bottom = (round(min(max(y, 0), height)) for y in (top, bottom))
        return Box(left, top, right, bottom) if left < right and top < bottom else None

    def _hull(self, across: float, down: float) -> tuple[float, float, float, float]:
        """It turns in pixels, since fractions of two unequal sides would shear it."""
        left, right = self.left * across, self.right * across
        top, bottom = self.top * down, self.bottom * down
        if not self.turn:
            return left, top, right, bottom
        cos, sin = math.cos(math.radians(self.turn)), math.sin(math.radians(self.turn))
        a, b = (right - left) / 2, (bottom - top) / 2
        x, y = left + a, top + b
        if self.turns_about_corner:
            x, y = left + a * cos - b * sin, top + a * sin + b * cos
        dx, dy = abs(a * cos) + abs(b * sin), abs(a * sin) + abs(b * cos)
        if self.is_round:
            dx, dy = math.hypot(a * cos, b * sin), math.hypot(a * sin, b * cos)
        return x - dx, y - dy, x + dx, y + dy


def numbers_of(values: Any, count: int | None = 4) -> list[float]:
    """Read numbers from a list, or from text such as "[8, 8, 32, 32]"."""
    parts = re.findall(r"[^\s,;()\[\]]+", values) if isinstance(values, str) else values
    try:
        numbers = [float(part.replace(",", ".")) for part in parts]
    except (AttributeError, TypeError, ValueError):
        numbers = []
    if not numbers or count not in (None, len(numbers)) or not all(abs(n) < HUGE for n in numbers):
        raise ValueError(f"its box has {str(values)[:80]} where {count or 'some'} numbers belong.")
    return numbers


def region_of(
    numbers: Sequence[float], style: Style, frame: Frame | None = None, turn: float = 0
) -> Region:
    """Corners may come in any order, and be a polygon's."""
    if style is Style.CORNERS:
        if len(numbers) % 2:
            raise ValueError(f"its outline has {len(numbers)} numbers, which make no points.")
        xs, ys = numbers[::2], numbers[1::2]
        return Region(min(xs), min(ys), max(xs), max(ys), frame, turn)
    x, y, width, height = numbers
    if style is Style.CENTRE_AND_SIZE:
        x, y = x - width / 2, y - height / 2
    return Region(x, y, x + width, y + height, frame, turn)


def turn_of(value: Any) -> float:
    return numbers_of([value], 1)[0] if value else 0


def rotation_in(record: dict[str, Any]) -> float:
    """CVAT exports a box's turn as an attribute, in degrees about the box's centre."""
    attributes = record.get("attributes")
    own = attributes.get("rotation") if isinstance(attributes, dict) else None
    return turn_of(own or record.get("rotation"))


def frame_of(width: Any, height: Any) -> Frame | None:
    """Many tools write no size, or zeros."""
    try:
        frame = float(width), float(height)
    except (TypeError, ValueError):
        return None
    return frame if all(1 < side < math.inf for side in frame) else None
