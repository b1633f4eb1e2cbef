"""Pictures -> the fixed-size pixels that a model takes. Torch and ONNX share this one path."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from fewvit.images.decoding import open_image
from fewvit.images.levels import Scale
from fewvit.images.sources import ImageLike
from fewvit.options import Size

PADDING = (128, 128, 128)
INK_REACH = 2.2  # Standard deviations from the centre to the edge.
INK_CANVAS = 2048


@dataclass(frozen=True)
class Preprocess:
    size: Size
    fit: str
    levels: Scale = None  # Of deep images.

    @property
    def least_side(self) -> int:
        return max(self.size) * 3 // 2

    def open(self, image: ImageLike) -> Image.Image:
        return open_image(image, self.least_side, self.levels)

    def pixels(self, picture: Image.Image) -> np.ndarray:
        """Return (height, width, 3) bytes."""
        height, width = self.size
        if self.fit == "ink":
            picture = around_ink(picture, width / height)
        box, target = (0.0, 0.0, *map(float, picture.size)), (width, height)
        scales = (width / picture.width, height / picture.height)
        if self.fit == "crop":
            kept = [min(s / max(scales), 1) * n for s, n in zip(scales, picture.size, strict=True)]
            left, top = (picture.width - kept[0]) / 2, (picture.height - kept[1]) / 2
            box = (left, top, picture.width - left, picture.height - top)
        elif self.fit == "pad":
            across, down = (max(1, round(side * min(scales))) for side in picture.size)
            target = (across, down)
        resized = picture.resize(target, Image.Resampling.BICUBIC, box, reducing_gap=3)  # type: ignore[arg-type]
        canvas = Image.new("RGB", (width, height), PADDING)
        canvas.paste(resized, ((width - target[0]) // 2, (height - target[1]) // 2))
        return np.array(canvas)


def border_colour(picture: Image.Image) -> np.ndarray:
    colours = np.asarray(picture)
    return np.median(np.concatenate([colours[0], colours[-1], colours[:, 0], colours[:, -1]]), 0)


def around_ink(picture: Image.Image, aspect: float) -> Image.Image:
    """Centre a drawing on its ink and scale it by the ink's spread. The border is the paper."""
    grey = np.asarray(picture.convert("L"), dtype=np.float32)
    paper = border_colour(picture)
    contrast = np.abs(grey - paper @ (0.299, 0.587, 0.114))
    if contrast.max() < 8:
        return picture
    rows, columns = np.nonzero(contrast > contrast.max() / 2)
    reach = INK_REACH * (max(columns.std() / aspect, rows.std()) + min(picture.size) / 50)
    across, down = max(1, round(2 * reach * aspect)), max(1, round(2 * reach))
    shrink = min(1, INK_CANVAS / max(across, down))
    left, top = columns.mean() + 0.5 - across / 2, rows.mean() + 0.5 - down / 2
    return picture.transform(
        (max(1, round(across * shrink)), max(1, round(down * shrink))),
        Image.Transform.EXTENT,
        (left, top, left + across, top + down),
        Image.Resampling.BILINEAR,
        fillcolor=tuple(map(int, paper)),
    )
