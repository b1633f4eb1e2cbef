"""Made-up parts: a woven surface in the colour of its product, perhaps with a spot."""

import numpy as np
from PIL import Image, ImageDraw

COLOURS = {"good": (120, 130, 140), "brass": (190, 150, 40), "rubber": (30, 60, 30)}
SPOT = (60, 20, 72, 32)


def part(number, product="good", spot=None, size=(96, 96), colour="magenta"):
    rng = np.random.default_rng([number, *COLOURS[product]])
    weave = 12 * np.sin(np.arange(size[0]) / 2 + rng.uniform(0, 7))[:, None]
    noise = rng.normal(0, 6, (size[1], size[0], 1))
    picture = Image.fromarray((COLOURS[product] + weave + noise).clip(0, 255).astype("uint8"))
    if spot:
        ImageDraw.Draw(picture).rectangle(spot, colour)
    return picture


def write_parts(folder, numbers, **how):
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        part(number, **how).save(folder / f"{number:03}.png")
    return folder


def overlaps(first, second):
    """Whether two boxes share a third of what they cover."""
    low, high = np.maximum(first[:2], second[:2]), np.minimum(first[2:], second[2:])
    shared = np.prod((high - low).clip(min=0))
    areas = (np.prod(np.subtract(box[2:], box[:2])) for box in (first, second))
    return shared > (sum(areas) - shared) / 3
