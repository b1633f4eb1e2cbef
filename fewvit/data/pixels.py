"""Pictures -> the fixed-size pixels that a model takes. Torch and ONNX share this one path."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from PIL import Image

from fewvit.data.example import ImageLike
from fewvit.data.images import open_image
from fewvit.devices import cores
from fewvit.options import Size

PADDING = (128, 128, 128)
Item, Result = TypeVar("Item"), TypeVar("Result")


@dataclass(frozen=True)
class Preprocess:
    size: Size
    fit: str

    def open(self, image: ImageLike) -> Image.Image:
        return open_image(image, at_least=max(self.size) * 3 // 2)

    def pixels(self, picture: Image.Image) -> np.ndarray:
        """Return (height, width, 3) bytes."""
        height, width = self.size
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


def in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Map in order on every core, staying only a few items ahead of the consumer."""
    workers = cores()
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 4 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
