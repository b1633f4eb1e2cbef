"""Made-up pictures, for measuring a network where no photo of the user's may be used."""

import numpy as np
from PIL import Image, ImageDraw

SHAPES = (3, 12, 50, 400)  # In a drawing.


def drawing(number: int, size: tuple[int, int]) -> np.ndarray:
    """Draw shapes and strokes on paper. Every other one is grainy too."""
    rng, count = np.random.default_rng(number), SHAPES[number // 2 % len(SHAPES)]
    height, width = size

    def colour() -> tuple[int, ...]:
        return tuple(rng.normal(rng.uniform(0, 255), 50, 3).clip(0, 255).astype(int).tolist())

    picture = Image.new("RGB", (width, height), colour() if number else "white")
    pen = ImageDraw.Draw(picture)
    for _ in range(count):
        spread = rng.normal(0, 0.6 / count**0.5, (5, 2))
        corners = ((rng.uniform(size=2) + spread) * (width, height)).ravel().tolist()
        (pen.polygon if rng.integers(3) else pen.line)(corners, colour())
    grain = rng.normal(0, 12 * (number % 2), (height, width, 1))
    return (np.asarray(picture) + grain).clip(0, 255).astype(np.uint8)
