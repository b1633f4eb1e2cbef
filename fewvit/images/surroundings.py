"""What lies along a picture's edge, and whether anything stands out from it."""

from typing import NamedTuple

import numpy as np

from fewvit.images.likeness import SIDE, sketch

MARGIN = 4  # Pixels of a sketch.
GRAIN = 6  # The weight of a gradient, beside a colour.
UNLIKE = 24  # Of 255, in any channel.
SMALLEST_OBJECT = 0.02  # A share of the picture.

_IS_EDGE = np.pad(np.zeros((SIDE - 2 * MARGIN,) * 2, bool), MARGIN, constant_values=True)


class Surroundings(NamedTuple):
    look: np.ndarray  # The edge's colours and grain, in levels of 255.
    hold_object: bool  # If not, the edge is part of the thing itself, such as a fabric.


def surroundings_of(image: bytes) -> Surroundings:
    picture = sketch(image)
    colours = picture[_IS_EDGE]
    grain = np.abs(np.gradient(picture.mean(2)))[:, _IS_EDGE].mean(1)
    look = np.append(np.quantile(colours, [0.25, 0.5, 0.75], axis=0), GRAIN * grain)
    is_unforeseen = np.abs(picture - _drawn_inwards(picture)).max(2) > UNLIKE
    gaps = np.abs(picture[is_unforeseen][::4, None] - colours[::4]).max(2).min(1)
    return Surroundings(look, 4 * (gaps > UNLIKE).sum() > SMALLEST_OBJECT * SIDE**2)


def _drawn_inwards(picture: np.ndarray) -> np.ndarray:
    """Fill the picture smoothly from its four sides alone, as a Coons patch."""
    steps = np.linspace(0, 1, SIDE)[:, None]

    def across(rows: np.ndarray) -> np.ndarray:
        return (1 - steps) * rows[:, :1] + steps * rows[:, -1:]

    down = across(picture.swapaxes(0, 1)).swapaxes(0, 1)
    return down + across(picture - down)
