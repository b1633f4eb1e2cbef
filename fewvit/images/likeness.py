"""Telling by their pixels whether two pictures are one shot.

Embeddings cannot: a little noise moves a photo farther than some photos of its class lie apart.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from fewvit.images.decoding import open_image

SIDE = 48  # Of a sketch. The distances below are in its pixels.
FINE, COARSE = 0.7, 3.0  # The outlines are what lies between these two blurs.
TILE, REACH = 14, 3  # Each tile may shift so far, which allows for a hand that shakes.
STEEP, DETAILED = 2, 0.55  # A picture is detailed if this share of it has such a gradient.
MOST_GAIN = 1.18  # Of brightness, from frame to frame.
NOISE = 20  # Of 255, over four pixels.


def sketch(image: bytes) -> np.ndarray:
    """Return (SIDE, SIDE, 3) floats."""
    small = open_image(image, at_least=SIDE).resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    return np.asarray(small, np.float32)


def is_same_frame(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether nothing came, went or moved between two sketches, however small a part it takes."""
    gain = np.clip((second.mean() + 1) / (first.mean() + 1), 1 / MOST_GAIN, MOST_GAIN)
    first = (gain * first).clip(max=255)
    strays = np.maximum(_beyond(first, second), _beyond(second, first))
    return bool(sliding_window_view(strays, (2, 2)).mean((2, 3)).max() <= NOISE)


def _beyond(picture: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return how far each pixel lies from the colours that the other picture has next to it."""
    around = sliding_window_view(np.pad(other, [(1, 1), (1, 1), (0, 0)], "edge"), (3, 3), (0, 1))
    return np.maximum(around.min((3, 4)) - picture, picture - around.max((3, 4))).max(2).clip(0)


def _blur(sigma: float) -> np.ndarray:
    weights = np.exp(-0.5 * np.square(np.subtract.outer(range(SIDE), range(SIDE)) / sigma))
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


_FINE, _COARSE = _blur(FINE), _blur(COARSE)


class Outlines:
    """What stays of a picture when its light changes."""

    def __init__(self, sketched: np.ndarray) -> None:
        grey = sketched.mean(2)
        self.lines = _FINE @ grey @ _FINE.T - _COARSE @ grey @ _COARSE.T
        self.is_detailed = np.mean(np.hypot(*np.gradient(grey)) > STEEP) > DETAILED

    def differences(self, others: Sequence["Outlines"]) -> np.ndarray:
        """Return 0 for the same picture, and near 1 for one that has nothing in common with it.

        Only detailed ones may shift. Any two photos of a plain shape would match if they could.
        """
        windows = sliding_window_view(np.stack([o.lines for o in others]), (TILE, TILE), (1, 2))
        tiles = range(REACH, SIDE - TILE, TILE)
        may_shift = np.array([self.is_detailed and other.is_detailed for other in others])
        left, whole = np.zeros(len(others)), np.zeros(len(others))
        for top, start in product(tiles, tiles):
            own = self.lines[top : top + TILE, start : start + TILE].ravel()
            shifted = windows[:, top - REACH : top + REACH + 1, start - REACH : start + REACH + 1]
            shifted = shifted.reshape(len(others), -1, TILE * TILE)
            energies = np.einsum("osp,osp->os", shifted, shifted) + own @ own
            errors = energies - 2 * shifted @ own
            best = range(len(others)), np.where(may_shift, errors.argmin(1), errors.shape[1] // 2)
            left, whole = left + errors[best], whole + energies[best]
        return (left + 1) / (whole + 1)  # Two blank pictures prove nothing.
