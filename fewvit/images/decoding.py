"""Any image -> the upright sRGB picture that a viewer would show."""

import hashlib
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, cast

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from fewvit.errors import FewvitError, cause_of
from fewvit.files import PathLike, open_ordinary
from fewvit.images.sources import Crop, ImageLike, content_of, path_of

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp"}
    | {".avif", ".heic", ".heif", ".jp2", ".ppm", ".pgm", ".pbm"}
)
MAX_PIXELS = 300_000_000
# How much less a JPEG takes if it is decoded smaller. A progressive one holds all its coefficients.
MOST_SAVING, PROGRESSIVE_SAVING = 16, 4
COSTS = {"WEBP": 2, "JPEG2000": 2}  # Their decoders take so many times the usual memory.
THINNEST = 16  # A row or a column costs about so many pixels by itself.
THUMBNAIL = 96
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "JPEG2000", "PPM")
HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
CHANGED = "it changed while it was being read"
UNDERSHOOT = 0.05  # Resampling leaves values this far below zero, as a share of the peak.
TURNS = {  # What makes a picture upright, by its EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
WHITES = (255, 1023, 4095, 16383, 65535)  # Of 8, 10, 12, 14 and 16 bits.
HOT_SHARE, FEWEST_HOT = 1e-4, 4  # So many pixels may lie above white,
MOST_HOT_SHARE = 0.02  # unless the picture is tiny.
# How far above white a picture may reach. Resampling and sharpening overshoot in floats.
INTEGER_SLACK, FLOAT_SLACK = 1.01, 1.25
WIDENED = 257  # An 8-bit value times this is its 16-bit one.

# Pillow's own limit is global, and lower than a phone's photos.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


class UnreadableError(FewvitError):
    """One image cannot be read. The message is the cause, without the name."""


class OversizedError(UnreadableError):
    kind = "too large"


def settled(image: ImageLike, copy: bool = True) -> ImageLike:
    """Read an open file now. `copy` pixels too, since a generator may refill or close them."""
    if hasattr(image, "read"):
        return content_of(cast(IO[bytes], image))
    is_buffer = isinstance(image, np.ndarray) and image.ndim == 1 and image.dtype == np.uint8
    if is_buffer or isinstance(image, bytearray | memoryview):  # An encoded file.
        return bytes(image)
    if copy and isinstance(image, np.ndarray | Image.Image):
        with suppress(Exception):  # Decoders raise many kinds. Its own answer will say which.
            return image.copy()
    return image.clone() if copy and hasattr(image, "clone") else image


def content_hash(image: ImageLike) -> str:
    """Return the SHA-256 of a file's bytes, or of the pixels of an image in memory."""
    if isinstance(image, bytes):
        return hashlib.sha256(image).hexdigest()
    if isinstance(image, Crop):
        return content_hash(f"{content_hash(image.file)} {image.box}".encode())
    if (path := path_of(image)) is None:
        picture = open_image(image)
        return hashlib.sha256(str(picture.size).encode() + picture.tobytes()).hexdigest()
    with _explaining(), open_ordinary(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def verified_bytes(file: PathLike | Crop | bytes, content: str) -> bytes:
    """Read a file whose hash was taken earlier. A crop comes as a PNG."""
    if isinstance(file, Crop):
        data = encoded(open_image(file), "PNG")
    else:
        with _explaining(), _stream_of(file) as stream:
            data = stream.read()
    if content_hash(file if isinstance(file, Crop) else data) != content:
        raise UnreadableError(CHANGED)
    return data


def open_image(image: ImageLike, at_least: int | None = None) -> Image.Image:
    """Decode an image. A JPEG is decoded smaller, but with sides of `at_least` pixels."""
    if isinstance(image, Crop):
        return _cut_out(image, at_least)
    with opened(image, at_least) as picture:
        return _as_shown(picture)


def upright_size(file: PathLike) -> tuple[int, int]:
    """Return the width and height that a viewer would show."""
    with opened(file) as picture:
        # Pillow turns a TIFF by itself, and gives its size as turned.
        on_its_side = picture.format != "TIFF" and orientation(picture) > 4
        return (picture.height, picture.width) if on_its_side else picture.size


def _cut_out(crop: Crop, at_least: int | None) -> Image.Image:
    (width, height), (left, top, right, bottom) = upright_size(crop.file), crop.box
    if at_least:
        at_least = math.ceil(at_least * min(width, height) / min(right - left, bottom - top))
    whole = open_image(crop.file, at_least)
    across, down = whole.width / width, whole.height / height
    return whole.crop((left * across, top * down, right * across, bottom * down))


def is_image(file: PathLike) -> bool:
    """Judge by the file's first bytes, whatever its name."""
    try:
        return bool(count_pixels(file))
    except UnreadableError:
        return False


def count_pixels(image: ImageLike, at_least: int | None = None) -> int:
    """Read only a file's header, so that a program can refuse a large image before decoding it.

    Given the side that it must have `at_least`, count what decoding takes. That is less for a JPEG.
    """
    image = settled(image, copy=False)
    with opened(image) as picture:
        whole = picture.width * picture.height
        if not at_least:
            return whole
        if picture is not image:
            picture.draft(None, (at_least, at_least))
        saving = PROGRESSIVE_SAVING if picture.info.get("progressive") else MOST_SAVING
        decoded = max(picture.width, THINNEST) * max(picture.height, THINNEST)
        return max(decoded, whole // saving) * COSTS.get(picture.format or "", 1)


@contextmanager
def opened(image: ImageLike, at_least: int | None = None) -> Iterator[Image.Image]:
    with _explaining():
        if path_of(image) is None and not isinstance(image, bytes):
            picture = image if isinstance(image, Image.Image) else _from_array(image)
            if 0 in picture.size:
                raise UnreadableError(f"it has no pixels: {picture.width} x {picture.height}")
            yield picture
            return
        with _stream_of(image) as file:
            if not (start := file.read(12)):
                raise UnreadableError("it is empty")
            picture = Image.open(file, formats=_formats(start))
            if picture.width * picture.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if at_least:
                picture.draft(None, (at_least, at_least))
            yield picture


def _stream_of(file: PathLike | bytes) -> IO[bytes]:
    return io.BytesIO(file) if isinstance(file, bytes) else open_ordinary(file)


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except UnreadableError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise OversizedError(f"over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except UnidentifiedImageError:
        raise UnreadableError("not an image, or in a format that fewvit does not read") from None
    except Exception as error:  # Decoders raise many kinds on damaged files.
        raise UnreadableError(cause_of(error)) from None


def suffix_of(image: bytes, given: str = "") -> str:
    """Return the suffix that was `given` if it fits the file's format, and else the usual one."""
    kind = Image.open(io.BytesIO(image), formats=_formats(image[:12])).format or ""
    kind = "JPEG" if kind == "MPO" else kind
    if Image.registered_extensions().get(given.lower()) == kind and given.lower() in SUFFIXES:
        return given
    return {"JPEG": ".jpg", "JPEG2000": ".jp2"}.get(kind, f".{kind.lower()}")


def thumbnail(picture: Image.Image, side: int = THUMBNAIL) -> bytes:
    small = picture.copy()
    small.thumbnail((side, side), Image.Resampling.BILINEAR, reducing_gap=1.5)
    return encoded(small, "JPEG", quality=70)


def encoded(picture: Image.Image, kind: str, **options: int) -> bytes:
    stream = io.BytesIO()
    picture.save(stream, kind, **options)
    return stream.getvalue()


def _formats(start: bytes) -> list[str]:
    """Name the decoders to try. Others, such as PostScript's, would run outside programs."""
    heic = start[4:] in HEIC_BRANDS
    if heic:
        try:
            from pillow_heif import register_heif_opener
        except ImportError:
            raise UnreadableError(
                "it is HEIC. That needs the extra fewvit[heic], which is: pip install pillow-heif"
            ) from None
        register_heif_opener()
    if not start.startswith((b"\xff\xd8", b"\x89PNG")):
        Image.init()
    else:
        Image.preinit()
    return [name for name in (*FORMATS, *["HEIF"] * heic) if name in Image.OPEN]


def _from_array(image: ImageLike) -> Image.Image:
    is_tensor = hasattr(image, "detach")
    if is_tensor:  # NumPy has no bfloat16.
        image = image.detach().cpu()
        image = image.float() if image.is_floating_point() else image
    array = np.asarray(image)
    channels = (1, 3, 4)
    if array.ndim == 3 and array.shape[0] in channels and (is_tensor or array.shape[2] > 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    shaped = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in channels)
    if not shaped or not array.size or array.dtype.kind not in "buif":
        raise UnreadableError(f"not an image: a {type(image).__name__} of shape {array.shape}")
    if not float(array.min()) >= -UNDERSHOOT * float(array.max()):
        raise UnreadableError("it has negative or NaN values; pass pixels that are not normalised")
    return Image.fromarray(eight_bits(array))


def orientation(picture: Image.Image) -> int:
    """`ImageOps.exif_transpose` also writes the EXIF back, and fails on any odd tag in it."""
    with suppress(Exception):  # A viewer shows a photo whose EXIF is beyond reading too.
        if (value := picture.getexif().get(ExifTags.Base.Orientation)) in TURNS:
            return int(value)
    return 1


def _as_shown(given: Image.Image) -> Image.Image:
    given.load()
    picture = given
    profile, is_jpeg = picture.info.get("icc_profile"), picture.format in ("JPEG", "MPO")
    turn = TURNS.get(orientation(picture))
    if picture.mode.startswith(("I", "F")):
        picture = Image.fromarray(eight_bits(np.asarray(picture)))
    if picture.has_transparency_data:
        layer = picture if picture.mode == "RGBA" else picture.convert("RGBA")
        picture = Image.new("RGB", layer.size, "white")
        picture.paste(layer, mask=layer)
    if not is_jpeg and picture.mode in ("L", "RGB") and np.max(picture.getextrema()) == 1:
        picture = picture.point(lambda value: 255 * value)  # A mask of 0 and 1.
    if profile and picture.mode in ("RGB", "CMYK"):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError, OSError):  # Viewers ignore a broken profile too.
            srgb = ImageCms.createProfile("sRGB")
            managed = ImageCms.profileToProfile(
                picture, io.BytesIO(profile), srgb, outputMode="RGB"
            )
            picture = managed or picture
    picture = picture if turn is None else picture.transpose(turn)
    if picture is given or picture.mode != "RGB":
        picture = picture.convert("RGB")  # It copies.
    picture.info = {}
    return picture


def short(content: str) -> str:
    """Return as much of a content hash as a model keeps of each image that it trained on."""
    return content[:16]


def eight_bits(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    if array.shape[2:] == (4,):  # Alpha often has a range of its own.
        return np.dstack([eight_bits(array[..., :3]), eight_bits(array[..., 3])])
    values = np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0, copy=False)
    values *= 255 / _white(values, is_integer=array.dtype.kind in "ui")
    return values.round(out=values).clip(0, 255, out=values).astype(np.uint8)


def _white(values: np.ndarray, is_integer: bool) -> float:
    """Return the smallest usual white that holds the picture, apart from a few hot pixels."""
    pixels = values.reshape(values.shape[0] * values.shape[1], -1).max(1)
    hot = min(max(FEWEST_HOT, HOT_SHARE * len(pixels)), MOST_HOT_SHARE * len(pixels))
    rank = len(pixels) - 1 - int(hot)
    pixels.partition(rank)
    peak = float(pixels[rank]) or float(pixels.max())
    if peak < 2:
        return 1.0
    if is_integer and peak <= WHITES[-1] and not any((row % WIDENED).any() for row in values):
        return WHITES[-1]
    slack = INTEGER_SLACK if is_integer else FLOAT_SLACK
    return next((white for white in WHITES if peak <= white * slack), peak)
