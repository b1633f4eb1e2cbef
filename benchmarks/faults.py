"""Faults drawn on good photos, so that settings can be chosen without a look at a real one."""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter


class Fault(NamedTuple):
    """Its lengths are shares of the photo's side."""

    is_line: bool
    reach: tuple[float, float]
    gains: tuple[float, ...]  # Of brightness. With none, it shows another part of the photo.
    blur: float = 0.002


FAULTS = {
    "scratch": Fault(True, (0.06, 0.15), (0.45, 0.6, 1.5)),
    "crack": Fault(True, (0.2, 0.4), (0.65, 0.75)),
    "chip": Fault(False, (0.01, 0.02), (0.45, 0.6, 1.5)),
    "stain": Fault(False, (0.025, 0.07), (0.65, 0.75, 0.85), blur=0.01),
    "shade": Fault(False, (0.1, 0.22), (0.65, 0.8), blur=0.008),
    "graft": Fault(False, (0.04, 0.12), ()),
}


def with_fault(photo: Image.Image, fault: Fault, seed: int) -> tuple[Image.Image, Image.Image]:
    """Return the photo with the fault near its middle, and the fault's mask."""
    rng, photo = np.random.default_rng(seed), photo.convert("RGB")
    side, centre = (photo.width * photo.height) ** 0.5, rng.uniform(0.3, 0.7, 2) * photo.size
    reach, pen = (
        side * rng.uniform(*fault.reach),
        ImageDraw.Draw(mask := Image.new("L", photo.size)),
    )
    if fault.is_line:
        steps = _directions(rng.uniform(0, 2 * np.pi) + rng.normal(0, 0.3, 12).cumsum()) * reach / 6
        points = centre + steps.cumsum(0) - steps.sum(0) / 2
        pen.line(points.ravel().tolist(), 255, max(1, round(side / 200)))
    else:
        spokes = _directions(np.arange(9) * 2 * np.pi / 9) * rng.uniform(0.6, 1.4, (9, 1))
        pen.polygon((centre + reach * spokes).ravel().tolist(), 255)
    if fault.gains:
        gain = rng.choice(fault.gains)
        other = photo.point(lambda level: min(255, level * gain))
    else:
        other = photo.rotate(rng.uniform(40, 140), center=tuple(centre + side * 0.05))
    soft = mask.filter(ImageFilter.GaussianBlur(side * fault.blur))
    return Image.composite(other, photo, soft), mask


def _directions(angles: np.ndarray) -> np.ndarray:
    return np.stack([np.cos(angles), np.sin(angles)], 1)
