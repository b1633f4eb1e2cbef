"""The copy of a photo that an index keeps: small, and with nothing in it but the picture."""

import re
from collections.abc import Iterator

import numpy as np
from PIL import Image

from fewvit.images.budget import room_for
from fewvit.images.decoding import (
    MAX_PIXELS,
    count_pixels,
    encoded,
    lossless,
    open_image,
    opened,
    orientation,
    samples_of,
    verified_bytes,
)
from fewvit.images.deep import as_tiff
from fewvit.images.sources import ImageLike, path_of

WHOLE_UP_TO = 512 * 2**10  # Bytes.
MOST_PIXELS = 4_000_000
SHORT_SIDE = 768  # Pixels. A model of 512 pixels reads a photo at this size.
LONG_SIDE = 65_500  # The most that a JPEG can have.
QUALITY, FULL_QUALITY = 90, 95

# What it takes to draw a picture in its right colours. All else may say where, when and by whom.
PNG_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"tRNS", b"iCCP", b"sRGB", b"gAMA", b"cHRM")
JPEG_NOTES = (b"JFIF\0", b"ICC_PROFILE\0", b"Adobe")
JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
JPEG_START, JPEG_END, JPEG_FIRST_NOTE = b"\xff\xd8", b"\xff\xd9", b"\xff\xe0"


def copy_of(image: ImageLike, content: str) -> bytes:
    """Return a small file with its pixels unchanged, and a large one smaller."""
    with room_for(file := _file_of(image, content), SHORT_SIDE):
        if len(file) <= WHOLE_UP_TO and count_pixels(file) <= MOST_PIXELS:
            return without_metadata(file)
        return _smaller(file)


def full_size_copy_of(image: ImageLike, content: str) -> bytes:
    """Return an upright file in which the image's boxes still hold."""
    with room_for(file := _file_of(image, content), MAX_PIXELS):
        if stripped := _stripped(file):
            return stripped
        if samples_of(file) or not (file.startswith(JPEG_START) or len(file) > WHOLE_UP_TO):
            return lossless(file)
        return encoded(open_image(file), "JPEG", quality=FULL_QUALITY, subsampling=0)


def without_metadata(file: bytes) -> bytes:
    if stripped := _stripped(file):
        return stripped
    exact = lossless(file)
    return exact if len(exact) <= WHOLE_UP_TO else _smaller(file)


def _file_of(image: ImageLike, content: str) -> bytes:
    is_encoded = isinstance(image, bytes) or path_of(image) is not None
    return verified_bytes(image, content) if is_encoded else lossless(image)


def _stripped(file: bytes) -> bytes | None:
    """A JPEG or PNG that is stored upright only loses bytes. Any other must be saved anew."""
    with opened(file) as picture:
        if orientation(picture) == 1:
            if file.startswith(b"\x89PNG"):
                return b"".join(_png_picture(file))
            if file.startswith(JPEG_START):
                return b"".join(_jpeg_picture(file))
    return None


def _smaller(file: bytes) -> bytes:
    if samples := samples_of(file):
        return as_tiff(_smaller_samples(samples.values), samples.profile)
    picture = _shrunk(open_image(file, at_least=SHORT_SIDE), Image.Resampling.LANCZOS)
    return encoded(picture, "JPEG", quality=QUALITY, subsampling=0)


def _smaller_samples(values: np.ndarray) -> np.ndarray:
    """A deep image stays deep, since the levels of its index may change."""
    planes = np.moveaxis(np.atleast_3d(values), 2, 0)
    pictures = (Image.fromarray(plane.astype(np.float32)) for plane in planes)
    small = np.dstack([np.asarray(_shrunk(each, Image.Resampling.HAMMING)) for each in pictures])
    small = small if values.dtype.kind == "f" else small.round()
    return small.astype(values.dtype).reshape(small.shape[: values.ndim])


def _shrunk(picture: Image.Image, how: Image.Resampling) -> Image.Image:
    width, height = picture.size
    scale = min(SHORT_SIDE / min(width, height), (MOST_PIXELS / width / height) ** 0.5)
    if (scale := min(scale, LONG_SIDE / max(width, height))) >= 1:
        return picture
    return picture.resize((max(1, round(width * scale)), max(1, round(height * scale))), how)


def _png_picture(file: bytes) -> Iterator[bytes]:
    yield file[: (start := 8)]
    while (kind := file[start + 4 : start + 8]) not in (b"", b"IEND"):
        end = start + 12 + int.from_bytes(file[start : start + 4])
        yield file[start:end] if kind in PNG_CHUNKS else b""
        start = end
    yield file[start : start + 12]


def _jpeg_picture(file: bytes) -> Iterator[bytes]:
    """Phones add further pictures and videos after the first one's end."""
    start = 0
    while (marker := JPEG_MARKER.search(file, start)) and marker[0] != JPEG_END:
        yield file[start : marker.start()]
        start = marker.end() + max(2, int.from_bytes(file[marker.end() : marker.end() + 2]))
        segment = file[marker.start() : start]
        if marker[0] < JPEG_FIRST_NOTE or segment[4:].startswith(JPEG_NOTES):
            yield segment
    yield file[start : marker.end() if marker else None]
