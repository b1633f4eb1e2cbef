"""Deep images have over 8 bits a sample. Their levels are the values shown as black and white."""

from collections.abc import Sequence
from statistics import median
from typing import Any, Literal, NamedTuple

import numpy as np

WHITES = (255, 1023, 4095, 16383, 65535)  # Of 8, 10, 12, 14 and 16 bits.
HOT_SHARE, FEWEST_HOT = 1e-4, 4  # So many pixels at either end may be faulty,
MOST_HOT_SHARE = 0.02  # unless the picture is tiny.
# How far above white a picture may reach. Resampling and sharpening overshoot in floats.
INTEGER_SLACK, FLOAT_SLACK = 1.01, 1.25
UNDERSHOOT = 0.05  # They also leave values this far below zero, as a share of the peak.
WIDENED = 257  # An 8-bit value times this is its 16-bit one.
NARROW = 1 / 16  # A picture that spans less of the way to white would lose its detail.
MARGIN = 0.1  # On each side of a narrow range, for later photos.
LEAST_INSIDE = 0.1  # The share of a picture's span that must lie within the levels.
STRIP = 2**20  # Samples that are converted at once.
# In place of levels: each image gets the usual white that holds it. Formats 1 and 2 were so made.
EACH: Literal["each"] = "each"


class Extent(NamedTuple):
    """The values that one picture holds, apart from a few faulty pixels."""

    low: float
    high: float
    contrast: float  # Between its darkest and its brightest pixel.
    is_float: bool
    is_widened: bool  # From 8 bits, so that its white is certain.

    @classmethod
    def of(cls, samples: np.ndarray) -> "Extent":
        colours, is_float = split_alpha(samples)[0], samples.dtype.kind == "f"
        darkest, high = _ends(colours.max(2))
        low = _ends(colours.min(2))[0] if colours.shape[2] > 1 else darkest
        is_widened = not is_float and high <= WHITES[-1] and _are_widened(colours)
        return cls(low, high, high - darkest, is_float, is_widened and high > 1)

    @property
    def usual_white(self) -> float:
        if self.high < 2:
            return 1.0
        if self.is_widened:
            return WHITES[-1]
        slack = FLOAT_SLACK if self.is_float else INTEGER_SLACK
        return next((white for white in WHITES if self.high <= white * slack), self.high)


class Levels(NamedTuple):
    black: float
    white: float
    is_float: bool  # Whole numbers and floats seldom share a scale.

    def __str__(self) -> str:
        return f"{self.black:g} to {self.white:g}"

    def holds(self, extent: Extent) -> bool:
        slack = UNDERSHOOT * (self.white - self.black)
        return self.black - slack <= extent.low and extent.high <= self.white + slack

    def can_show(self, extent: Extent) -> bool:
        inside = min(extent.high, self.white) - max(extent.low, self.black)
        return self.holds(extent) or inside >= LEAST_INSIDE * (extent.high - extent.low)


Scale = Levels | Literal["each"] | None  # None until there is a deep photo to go by.


def scale_from_json(stored: Any) -> Scale:
    if stored is None or stored == EACH:
        return stored
    black, white, is_float = stored
    if not black < white:
        raise ValueError("its levels are out of order")
    return Levels(float(black), float(white), bool(is_float))


def levels_of(extents: Sequence[Extent]) -> Levels:
    """Go from 0 to a usual white. If that would lose detail, span just the values that occur."""
    is_float = 2 * sum(extent.is_float for extent in extents) > len(extents)
    extents = [extent for extent in extents if extent.is_float == is_float]
    low, high = min(each.low for each in extents), max(each.high for each in extents)
    white = max(extent.usual_white for extent in extents)
    is_narrow = 0 < median(extent.contrast for extent in extents) < NARROW * white
    is_signed = low < -UNDERSHOOT * high
    if low < high and (is_narrow or is_signed) and not all(each.is_widened for each in extents):
        margin = MARGIN * (high - low)
        return Levels(low - margin, high + margin, is_float)
    return Levels(0, white, is_float)


def widened(scale: Scale, extents: Sequence[Extent]) -> Scale:
    """Return levels that hold these pictures too."""
    if not isinstance(scale, Levels):
        return levels_of(extents) if extents else scale
    outside = [e for e in extents if e.is_float == scale.is_float and not scale.holds(e)]
    if not outside:
        return scale
    needed = levels_of(outside)
    return Levels(min(scale.black, needed.black), max(scale.white, needed.white), scale.is_float)


def eight_bits(samples: np.ndarray, scale: Scale) -> np.ndarray:
    """Raise ValueError if the levels would leave next to nothing of the picture."""
    extent, (colours, alpha) = Extent.of(samples), split_alpha(samples)
    if scale == EACH:
        scale = Levels(0, extent.usual_white, extent.is_float)
    elif not isinstance(scale, Levels) or scale.is_float != extent.is_float:
        scale = levels_of([extent])
    elif not scale.can_show(extent):
        raise ValueError(
            f"its values, {extent.low:g} to {extent.high:g}, lie outside those of the enrolled "
            f"photos, {scale}"
        )
    layers = [_scaled(colours, scale.black, scale.white)]
    if alpha is not None:  # It often has a range of its own.
        layers.append(_scaled(alpha, 0, Extent.of(alpha).usual_white))
    joined = np.dstack(layers) if layers[1:] else layers[0]
    return joined[..., 0] if joined.shape[2] == 1 else joined


def split_alpha(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Both parts are (height, width, channels)."""
    layers = np.atleast_3d(samples)
    return (layers[..., :-1], layers[..., -1:]) if layers.shape[2] in (2, 4) else (layers, None)


def _ends(plane: np.ndarray) -> tuple[float, float]:
    """It reorders the plane."""
    values = plane[np.isfinite(plane)] if plane.dtype.kind == "f" else plane.ravel()
    if not len(values):
        return 0, 0
    hot = int(min(max(FEWEST_HOT, HOT_SHARE * len(values)), MOST_HOT_SHARE * len(values)))
    values.partition([hot, -1 - hot])
    low, high = float(values[hot]), float(values[-1 - hot])
    return (low, high) if low < high else (float(values.min()), float(values.max()))


def _are_widened(colours: np.ndarray) -> bool:
    return colours.dtype.itemsize > 1 and not any((row % WIDENED).any() for row in colours)


def _scaled(layers: np.ndarray, black: float, white: float) -> np.ndarray:
    result, rows = np.empty(layers.shape, np.uint8), max(1, STRIP // layers[0].size)
    for top in range(0, len(layers), rows):
        strip = (layers[top : top + rows].astype(float) - black) * (255 / (white - black))
        result[top : top + rows] = np.nan_to_num(strip, posinf=0).round().clip(0, 255)
    return result
