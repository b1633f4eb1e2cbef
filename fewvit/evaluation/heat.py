"""Heat maps: drawing one on its picture, and scoring them against masks of the faults."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from fewvit.errors import FewvitError
from fewvit.images.decoding import UnreadableError, open_image
from fewvit.images.sources import Box
from fewvit.results import Heat, Prediction

# Heat, and its colour with opacity. The page has the same scale.
SCALE = {0.85: (255, 230, 0, 0), 1.0: (255, 200, 0, 110), 1.3: (235, 0, 30, 160)}
STEPS, HOTTEST = 2**16, 64  # Of the histogram in which pixels are ranked.


def heated(picture: Image.Image, answer: Prediction) -> Image.Image:
    """A part that is unknown gets its worst place boxed too."""
    assert answer.heat
    values = _stretched(answer.heat, picture.size)
    channels = [np.interp(values, [*SCALE], each) for each in np.transpose([*SCALE.values()])]
    colours = Image.fromarray(np.dstack(channels).astype(np.uint8))
    grey = picture.convert("L").convert("RGBA")  # Or a yellow part would look hot.
    canvas = Image.alpha_composite(grey, colours).convert("RGB")
    if answer.unknown and answer.worst_box:
        left, top = answer.box[:2] if answer.box else (0, 0)
        own = Box(*np.subtract(answer.worst_box, [left, top] * 2).tolist())
        box, line = (
            own.placed(answer.heat.size, Box(0, 0, *canvas.size)),
            max(canvas.size) // 300 + 1,
        )
        ImageDraw.Draw(canvas).rectangle(box, outline="black", width=2 * line)
        ImageDraw.Draw(canvas).rectangle(box, outline="white", width=line)
    return canvas


def pixel_auroc(maps: Iterable[tuple[Heat, Path | None]]) -> float | None:
    """Return the chance that a faulty pixel is hotter than a sound one. No mask means no fault."""
    sound, faulty = counts = np.zeros((2, STEPS))
    for heat, mask in maps:
        steps = (_stretched(heat, heat.size) * STEPS / HOTTEST).astype(int).clip(0, STEPS - 1)
        places = steps + STEPS * _faults_in(mask, heat.size) if mask else steps
        counts += np.bincount(places.ravel(), minlength=2 * STEPS).reshape(2, STEPS)
    if not (pairs := sound.sum() * faulty.sum()):
        return None
    return float(faulty @ (sound.cumsum() - sound / 2) / pairs)


def _stretched(heat: Heat, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(Image.fromarray(heat.grid).resize(size, Image.Resampling.BILINEAR))


def _faults_in(mask: Path, size: tuple[int, int]) -> np.ndarray:
    try:
        picture = open_image(mask)
    except UnreadableError as error:
        raise FewvitError(f"Cannot read the mask {mask}: {error}") from None
    if picture.size != size:
        sizes = "{} x {} pixels, and its photo {} x {}".format(*picture.size, *size)
        raise FewvitError(f"The mask {mask} has {sizes}.")
    return np.asarray(picture).max(2) > 0
