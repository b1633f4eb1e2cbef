"""Pixels of any depth -> 8 bits. Neither files nor arrays state their white, so it is inferred."""

import numpy as np

WHITES = (255, 1023, 4095, 16383, 65535)  # Of 8, 10, 12, 14 and 16 bits.
HOT_SHARE, FEWEST_HOT = 1e-4, 4  # So many pixels may lie above white,
MOST_HOT_SHARE = 0.02  # unless the picture is tiny.
# How far above white a picture may reach. Resampling and sharpening overshoot in floats.
INTEGER_SLACK, FLOAT_SLACK = 1.01, 1.25
WIDENED = 257  # An 8-bit value times this is its 16-bit one.


def eight_bits(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    if array.shape[2:] == (4,):  # Alpha often has a range of its own.
        return np.dstack([eight_bits(array[..., :3]), eight_bits(array[..., 3])])
    values = np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0, copy=False)
    white = _white(values, is_integer=array.dtype.kind in "ui")
    return (values * (255 / white)).round().clip(0, 255).astype(np.uint8)


def _white(values: np.ndarray, is_integer: bool) -> float:
    """Return the smallest usual white that holds the picture, apart from a few hot pixels."""
    pixels = values.reshape(values.shape[0] * values.shape[1], -1).max(1)
    hot = min(max(FEWEST_HOT, HOT_SHARE * len(pixels)), MOST_HOT_SHARE * len(pixels))
    rank = len(pixels) - 1 - int(hot)
    peak = float(np.partition(pixels, rank)[rank]) or float(pixels.max())
    if peak < 2:
        return 1.0
    if is_integer and peak <= WHITES[-1] and not (values % WIDENED).any():
        return WHITES[-1]
    slack = INTEGER_SLACK if is_integer else FLOAT_SLACK
    return next((white for white in WHITES if peak <= white * slack), peak)
