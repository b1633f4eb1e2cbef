"""What lies along a picture's edge, and whether anything stands out from it."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fewvit.images.likeness import SIDE, sketch

MARGIN = 4  # Pixels of a sketch.
GRAIN = 6  # The weight of a gradient, beside a colour.
UNLIKE = 24  # Of 255, in any channel.
SPECK, SOLID = 7, 0.45  # An object fills so much of some square with this side. Specks do not.

_IS_EDGE = np.pad(np.zeros((SIDE - 2 * MARGIN,) * 2, bool), MARGIN, constant_values=True)


def edge_look(image: bytes) -> np.ndarray:
    """Return the edge's colours and grain, in levels of 255."""
    picture = sketch(image)
    grain = np.abs(np.gradient(picture.mean(2)))[:, _IS_EDGE].mean(1)
    return np.append(np.quantile(picture[_IS_EDGE], [0.25, 0.5, 0.75], axis=0), GRAIN * grain)


def holds_object(image: bytes) -> bool:
    """If not, the edge is part of the thing itself, such as a fabric."""
    picture = sketch(image)
    colours = picture[_IS_EDGE]
    is_foreign = np.abs(picture - _drawn_inwards(picture)).max(2) > UNLIKE
    gaps = np.abs(picture[is_foreign].astype(np.int16)[:, None] - colours[::4].astype(np.int16))
    is_foreign[is_foreign] = gaps.max(2).min(1) > UNLIKE
    is_solid = sliding_window_view(is_foreign, (SPECK, SPECK)).mean((2, 3)) > SOLID
    return bool(is_solid.any())


def _drawn_inwards(picture: np.ndarray) -> np.ndarray:
    """Fill the picture smoothly from its four sides alone, as a Coons patch."""
    steps = np.linspace(0, 1, SIDE)[:, None]

    def across(rows: np.ndarray) -> np.ndarray:
        return (1 - steps) * rows[:, :1] + steps * rows[:, -1:]

    down = across(picture.swapaxes(0, 1)).swapaxes(0, 1)
    return down + across(picture - down)
