"""What a finder learns from: how large to see the scenes, and random views of them."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageEnhance

from fewvit.datasets.examples import Scene
from fewvit.encoders.finder import Framing
from fewvit.images.boxes import areas, as_array, centres
from fewvit.images.budget import room_for
from fewvit.images.decoding import open_image, upright_size
from fewvit.images.levels import Scale
from fewvit.progress import progress_bar
from fewvit.threads import in_threads

# An object is to span so many patches, if a scene then spans no more than so many.
OBJECT_AND_SCENE = ((4.5, 40), (2.5, 100), (1.75, 400))
FEWEST_PATCHES = 20  # Along a scene's side.
VIEW_PATCHES = 24
OF_BACKGROUNDS = 0.2  # The largest share of the views.
AT_AN_OBJECT, TURNED = 0.75, 0.375  # Shares of the views.
ZOOM, STRETCH, LIGHT = (-0.7, 0.6), (-0.2, 0.2), (-0.4, 0.4)  # As powers of two.


class View(NamedTuple):
    scene: int
    patches: np.ndarray  # (rows, columns, channels)
    boxes: np.ndarray  # In patches, and cut to the view.
    shown: np.ndarray  # How much of each object lies in it.
    labels: np.ndarray


def framing_of(scenes: Sequence[Scene], patch: int) -> Framing:
    boxed = [(as_array(s.boxes), np.sqrt(np.prod(upright_size(s.file)))) for s in scenes if s.boxes]
    relative = np.concatenate([boxes / side for boxes, side in boxed])
    share = float(np.median(np.sqrt(areas(relative))))
    patches = max(FEWEST_PATCHES, *(min(span / share, most) for span, most in OBJECT_AND_SCENE))
    side, enlarged = float(np.median([side for _, side in boxed])), patches * patch
    longest = float(np.quantile((relative[:, 2:] - relative[:, :2]).max(1), 0.95))
    return Framing(patch, side, enlarged / side, share * enlarged, longest * enlarged)


def views_of(
    scenes: Sequence[Scene],
    count: int,
    framing: Framing,
    levels: Scale,
    encode: Callable[[np.ndarray], np.ndarray],
) -> list[View]:
    rng = np.random.default_rng(0)
    side = min(VIEW_PATCHES, round(framing.scene_side * framing.zoom / framing.patch))

    def drawn() -> Iterator[tuple[int, Image.Image, np.ndarray]]:
        for number, times in _shares(scenes, count, rng).items():
            scene, size = scenes[number], upright_size(scenes[number].file)
            zoom = _zoom_for(scene, size, framing)
            with room_for(scene.file, at_least := int(2 * zoom * min(size)) + 1):
                picture = open_image(scene.file, at_least, levels)
            scale = picture.width / size[0]
            boxes = as_array(scene.boxes) * scale
            for _ in range(times):
                yield number, *_view(picture, boxes, zoom / scale, side * framing.patch, rng)

    def encoded(view: tuple[int, Image.Image, np.ndarray]) -> View:
        number, picture, boxes = view
        cut = boxes.clip(0, picture.width)
        shown, patches = areas(cut) / areas(boxes), encode(np.asarray(picture)).astype(np.float16)
        labels, inside = np.array(scenes[number].labels, object), shown > 0
        return View(number, patches, cut[inside] / framing.patch, shown[inside], labels[inside])

    views = in_threads(encoded, drawn())
    return list(progress_bar("Viewing the scenes", count, iterable=views, unit=" views"))


def _shares(scenes: Sequence[Scene], count: int, rng: np.random.Generator) -> dict[int, int]:
    """Deal the views to the scenes, by their numbers."""
    boxed, empty = (
        [n for n, s in enumerate(scenes) if bool(s.boxes) is has] for has in (True, False)
    )
    few = round(count * min(OF_BACKGROUNDS, len(empty) / len(scenes)))
    dealt = [np.resize(rng.permutation(boxed), count - few), np.resize(rng.permutation(empty), few)]
    numbers, times = np.unique(np.concatenate(dealt).astype(int), return_counts=True)
    return dict(zip(numbers.tolist(), times.tolist(), strict=True))


def _zoom_for(scene: Scene, size: tuple[int, int], framing: Framing) -> float:
    """Of the zooms that finding would try, take the one that gives objects their usual size."""
    zooms = framing.zooms(size)
    if not scene.boxes:
        return zooms[0]
    side = np.median(np.sqrt(areas(as_array(scene.boxes))))
    return min(zooms, key=lambda zoom: abs(np.log(zoom * side / framing.object_side)))


def _view(
    picture: Image.Image, boxes: np.ndarray, zoom: float, side: int, rng: np.random.Generator
) -> tuple[Image.Image, np.ndarray]:
    """Return a square part, zoomed, mirrored, turned and lit at random, and the boxes on it."""
    zooms = zoom * 2 ** (rng.uniform(*ZOOM) + rng.uniform(*STRETCH) * np.array([1, -1]))
    window = np.ceil(side / zooms)
    if len(boxes) and rng.random() < AT_AN_OBJECT:
        start = rng.choice(centres(boxes)) - window * rng.uniform(0.15, 0.85, 2)
    else:
        start = rng.uniform(0, picture.size) - window / 2
    slack = picture.size - window
    left, top = start = start.clip(np.minimum(0, slack), np.maximum(0, slack)).round()
    view = picture.crop((left, top, left + window[0], top + window[1]))
    view = view.resize((side, side), Image.Resampling.BICUBIC)
    boxes = (boxes - np.tile(start, 2)) * np.tile(side / window, 2)
    if rng.random() < 0.5:
        view = view.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        boxes = boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [side, 0, side, 0]
    for _ in range(rng.integers(1, 4) if rng.random() < TURNED else 0):
        view = view.transpose(Image.Transpose.ROTATE_90)
        boxes = boxes[:, [1, 2, 3, 0]] * [1, -1, 1, -1] + [0, side, 0, side]
    for change in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        view = change(view).enhance(2 ** rng.uniform(*LIGHT))
    return view, boxes
