"""Boxes drawn on their picture, for `detect --draw` and the report."""

import colorsys
import zlib
from collections import Counter
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fewvit.errors import printable
from fewvit.images.boxes import as_array, shared_areas
from fewvit.results import Detection

SMALLEST, LARGEST = 480, 4096  # Pixels of a drawn picture's longer side.
LEAST_TEXT = 11  # Pixels.
LONGEST_LABEL, MOST_IN_LEGEND = 60, 200
UNKNOWN, GREY = "unknown", (200, 200, 200)
LINING = (60, 60, 60)  # Inside a box's line, which a white tray would hide.

Colour = tuple[int, int, int]
Key = str | None  # A label, or None for the unknown objects.


def drawn(picture: Image.Image, found: Detection) -> Image.Image:
    """Each box gets its label. If those would cover each other, it gets a number in a legend."""
    assert found.size
    scale = float(np.clip(max(found.size), SMALLEST, LARGEST)) / max(found.size)
    width, height = (max(1, round(side * scale)) for side in found.size)
    canvas = picture.resize((width, height), Image.Resampling.BICUBIC)
    if not found.objects:
        return canvas
    boxes = as_array([each.box for each in found.objects if each.box]) * scale
    keys = [None if each.unknown else each.label for each in found.objects]
    typical = float(np.median((boxes[:, 2:] - boxes[:, :2]).min(1)))
    size = round(max(LEAST_TEXT, min(max(width, height) / 45, typical / 3)))
    counts = Counter(keys)
    numbers = {key: n for n, key in enumerate(sorted(counts, key=lambda k: (k is None, k)), 1)}
    texts = [_text_of(key) for key in keys]
    if _is_crowded(_tags(boxes, texts, size, width)):
        size = max(LEAST_TEXT, round(size * 0.7))
    if needs_legend := _is_crowded(_tags(boxes, texts, size, width)) or not all(
        map(_font_file, texts)
    ):
        texts = [str(numbers[key]) for key in keys]
    pen, line = ImageDraw.Draw(canvas), max(2, size // 8)
    for box, key in zip(boxes, keys, strict=True):
        pen.rectangle(tuple(box), outline=LINING, width=line + line // 2)
        pen.rectangle(tuple(box), outline=colour_of(key), width=line)
    for tag, text, key in zip(_tags(boxes, texts, size, width), texts, keys, strict=True):
        _write(pen, tag, text, size, colour_of(key))
    if not needs_legend:
        return canvas
    entries = {key: f"{n}: {_text_of(key)} ({counts[key]})" for key, n in numbers.items()}
    return _with_legend(canvas, entries)


def colour_of(key: Key) -> Colour:
    """A label has the same light colour in every picture."""
    if key is None:
        return GREY
    code = zlib.crc32(key.encode())
    red, green, blue = colorsys.hls_to_rgb(code % 360 / 360, 0.68 + code // 360 % 2 / 8, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def _text_of(key: Key) -> str:
    text = UNKNOWN if key is None else printable(key)
    return text if len(text) <= LONGEST_LABEL else f"{text[: LONGEST_LABEL - 1]}…"


def _tags(boxes: np.ndarray, texts: Sequence[str], size: int, width: int) -> np.ndarray:
    """Return where each text goes: on top of its box, and within the picture."""
    lengths, height = np.array([_length(text, size) for text in texts]), 1.3 * size
    lefts, tops = np.minimum(boxes[:, 0], width - lengths).clip(min=0), boxes[:, 1] - height
    return np.stack([lefts, tops.clip(min=0), lefts + lengths, tops.clip(min=0) + height], 1)


def _is_crowded(tags: np.ndarray) -> bool:
    shared = shared_areas(tags, tags)
    return bool((shared.sum(1) > 1.15 * shared.diagonal()).any())


def _with_legend(picture: Image.Image, entries: dict[Key, str]) -> Image.Image:
    size = max(LEAST_TEXT + 3, max(picture.size) // 60)
    width = max(picture.width, round(max(_length(text, size) for text in entries.values())) + size)
    left, top, placed = size / 2, picture.height + size / 2, []
    for key, text in list(entries.items())[:MOST_IN_LEGEND]:
        if left + (length := _length(text, size)) > width:
            left, top = size / 2, top + 1.8 * size
        placed.append((np.array([left, top, left + length, top + 1.3 * size]), text, key))
        left += length + size / 2
    canvas = Image.new("RGB", (width, round(top + 1.8 * size)), "white")
    canvas.paste(picture)
    for tag, text, key in placed:
        _write(ImageDraw.Draw(canvas), tag, text, size, colour_of(key))
    return canvas


def _write(pen: ImageDraw.ImageDraw, tag: np.ndarray, text: str, size: int, fill: Colour) -> None:
    pen.rectangle(tuple(tag), fill=fill)
    pen.text(tuple((tag[:2] + tag[2:]) / 2), text, "black", _font(text, size), anchor="mm")


def _length(text: str, size: int) -> float:
    return _font(text, size).getlength(text) + size / 2


@lru_cache(1024)
def _font(text: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(_font_file(text) or _fonts()[0], size)


@lru_cache(4096)
def _font_file(text: str) -> str | None:
    """Return the first font that has every character."""
    from matplotlib.font_manager import get_font

    def has_all(file: str) -> bool:
        return all(map(get_font(file).get_char_index, map(ord, text)))

    return next(filter(has_all, _fonts()), None)


@cache
def _fonts() -> list[str]:
    """DejaVu Sans, which comes with matplotlib, and then this machine's upright fonts."""
    from matplotlib.font_manager import findfont, fontManager

    plain = (font for font in fontManager.ttflist if font.style == "normal")
    others = (font.fname for font in plain if "Last Resort" not in font.name)
    return list(dict.fromkeys([str(findfont("DejaVu Sans")), *sorted(others)]))
