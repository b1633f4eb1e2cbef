"""Any image -> the upright sRGB picture that a viewer would show."""

import hashlib
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, NamedTuple, cast

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from fewvit.errors import FewvitError, cause_of
from fewvit.files import PathLike, open_ordinary
from fewvit.images import deep
from fewvit.images.deep import Deep
from fewvit.images.levels import EACH, UNDERSHOOT, Extent, Scale, eight_bits, levels_of
from fewvit.images.sources import Box, Crop, ImageLike, content_of, path_of

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp"}
    | {".avif", ".heic", ".heif", ".jp2", ".ppm", ".pgm", ".pbm"}
)
MAX_PIXELS = 300_000_000
# How much less a JPEG takes if it is decoded smaller. A progressive one holds all its coefficients.
MOST_SAVING, PROGRESSIVE_SAVING = 16, 4
COSTS = {"WEBP": 2, "JPEG2000": 2}  # Their decoders take so many times the usual memory.
MOST_COST = 4  # Of colour in floats. An image that takes more counts as a larger one.
THINNEST = 16  # A row or a column costs about so many pixels by itself.
THUMBNAIL = 96
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "AVIF", "JPEG2000", "PPM")
HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
CHANGED = "it changed while it was being read"
PALE = 240  # A grey that would vanish on white.
MOST_PALE, MOST_OPAQUE = 0.9, 0.95  # Shares of what is drawn, and of the whole picture.
TURNS = {  # What makes a picture upright, by its EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow's own limit is global, and lower than a phone's photos.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


class UnreadableError(FewvitError):
    """One image cannot be read. The message is the cause, without the name."""


class OversizedError(UnreadableError):
    kind = "too large"


class Samples(NamedTuple):
    """An upright deep image."""

    values: np.ndarray  # (height, width), or (height, width, channels)
    profile: bytes | None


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
        return crop_hash(content_hash(image.file), image.box)
    if (path := path_of(image)) is None:
        picture, extent = open_image(image), extent_of(image)
        is_deeper = extent and levels_of([extent])[:2] not in ((0, 1), (0, 255))
        header = f"{picture.size}{extent if is_deeper else ''}"
        return hashlib.sha256(header.encode() + picture.tobytes()).hexdigest()
    with _explaining(), open_ordinary(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def crop_hash(file_hash: str, box: Box) -> str:
    return content_hash(f"{file_hash} {box}".encode())


def verified_bytes(file: PathLike | Crop | bytes, content: str) -> bytes:
    """Read a file whose hash was taken earlier. A crop comes as a file of its own."""
    if isinstance(file, Crop):
        data = lossless(file)
    else:
        with _explaining(), _stream_of(file) as stream:
            data = stream.read()
    if content_hash(file if isinstance(file, Crop) else data) != content:
        raise UnreadableError(CHANGED)
    return data


def open_image(image: ImageLike, at_least: int | None = None, levels: Scale = None) -> Image.Image:
    """Decode an image. A JPEG is decoded smaller, but with sides of `at_least` pixels."""
    if isinstance(image, Crop):
        return _cut_out(image, at_least, levels)
    with opened(image, at_least, by_pillow=levels == EACH) as picture:
        if not isinstance(picture, Deep):
            picture.load()  # It turns a TIFF upright, and drops its orientation.
            may_be_mask = picture.format not in ("JPEG", "MPO")
            return _as_shown(picture, orientation(picture), may_be_mask)
        shallow = Image.fromarray(eight_bits(picture.load(), levels))
        shallow.info["icc_profile"] = picture.profile
        return _as_shown(shallow, orientation(picture), may_be_mask=False)


def samples_of(image: ImageLike) -> Samples | None:
    """Return None for an image of 8 bits, without decoding it."""
    with opened(image.file if isinstance(image, Crop) else image) as picture:
        if not isinstance(picture, Deep):
            return None
        values, turn = picture.load(), orientation(picture)
    values = values.swapaxes(0, 1) if turn > 4 else values
    values = values[:: -1 if turn in (3, 4, 7, 8) else 1, :: -1 if turn in (2, 3, 6, 7) else 1]
    if isinstance(image, Crop):
        values = values[image.box.top : image.box.bottom, image.box.left : image.box.right]
    return Samples(values, picture.profile)


def extent_of(image: ImageLike) -> Extent | None:
    return Extent.of(samples.values) if (samples := samples_of(image)) else None


def lossless(image: ImageLike) -> bytes:
    """Return the upright picture as a PNG, or a deep one as a TIFF."""
    samples = samples_of(image)
    return deep.as_tiff(*samples) if samples else encoded(open_image(image), "PNG")


def upright_size(file: ImageLike) -> tuple[int, int]:
    """Return the width and height that a viewer would show."""
    with opened(file) as picture:
        is_turned = not isinstance(picture, Deep) and picture.format == "TIFF"  # By Pillow itself.
        width, height = picture.size
        return (height, width) if not is_turned and orientation(picture) > 4 else (width, height)


def _cut_out(crop: Crop, at_least: int | None, levels: Scale) -> Image.Image:
    (width, height), (left, top, right, bottom) = upright_size(crop.file), crop.box
    if at_least:
        at_least = math.ceil(at_least * min(width, height) / min(right - left, bottom - top))
    whole = open_image(crop.file, at_least, levels)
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
        whole = math.prod(picture.size)
        if not at_least:
            return whole
        if isinstance(picture, Deep):
            return _area(picture.size) * picture.cost
        if picture is not image:
            picture.draft(None, (at_least, at_least))
        saving = PROGRESSIVE_SAVING if picture.info.get("progressive") else MOST_SAVING
        return max(_area(picture.size), whole // saving) * COSTS.get(picture.format or "", 1)


def _area(size: tuple[int, int]) -> int:
    return math.prod(max(side, THINNEST) for side in size)


@contextmanager
def opened(
    image: ImageLike, at_least: int | None = None, by_pillow: bool = False
) -> Iterator[Image.Image | Deep]:
    """An index of format 1 or 2 enrolled its deep photos `by_pillow`, and must see new ones so."""
    with _explaining():
        if path_of(image) is None and not isinstance(image, bytes):
            picture = _if_deep(image) if isinstance(image, Image.Image) else _from_array(image)
            if 0 in picture.size:
                raise UnreadableError("it has no pixels: {} x {}".format(*picture.size))
            yield picture
            return
        with _stream_of(image) as file:
            picture = _header_of(file, by_pillow)
            cost = picture.cost if isinstance(picture, Deep) else 1
            if math.prod(picture.size) * max(1, cost / MOST_COST) > MAX_PIXELS:
                raise Image.DecompressionBombError
            if at_least and not isinstance(picture, Deep):
                picture.draft(None, (at_least, at_least))
            yield picture


def _header_of(file: IO[bytes], by_pillow: bool) -> Image.Image | Deep:
    if not (start := file.read(12)):
        raise UnreadableError("it is empty")
    if start.startswith(deep.TIFF_MARKS):
        return _if_deep(deep.open_tiff(file, by_pillow))
    picture = Image.open(file, formats=_formats(start))
    is_colour_png = picture.format == "PNG" and picture.mode in ("RGB", "RGBA")
    if is_colour_png and not by_pillow and deep.is_deep_png(file):
        load, profile = partial(deep.png_samples, file), picture.info.get("icc_profile")
        return Deep(picture.size, load, partial(orientation, picture), profile, cost=4)
    return _if_deep(picture)


def _if_deep(picture: Image.Image | Deep) -> Image.Image | Deep:
    """Pillow holds deep grey pictures itself."""
    if isinstance(picture, Deep) or not picture.mode.startswith(("I", "F")):
        return picture
    if picture.format == "TIFF":  # Pillow turns it.
        return Deep(picture.size, partial(np.asarray, picture), cost=2)
    return Deep(picture.size, partial(np.asarray, picture), partial(orientation, picture), cost=2)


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
    kind = "TIFF"
    if not image.startswith(deep.TIFF_MARKS):
        kind = Image.open(io.BytesIO(image), formats=_formats(image[:12])).format or ""
    kind = "JPEG" if kind == "MPO" else kind
    if Image.registered_extensions().get(given.lower()) == kind and given.lower() in SUFFIXES:
        return given
    return {"JPEG": ".jpg", "JPEG2000": ".jp2"}.get(kind, f".{kind.lower()}")


def thumbnail(picture: Image.Image, side: int = THUMBNAIL) -> bytes:
    small = picture.copy()
    small.thumbnail((side, side), Image.Resampling.BILINEAR, reducing_gap=1.5)
    return encoded(small, "JPEG", quality=70)


def encoded(picture: Image.Image, kind: str, **options: int | bytes) -> bytes:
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


def _from_array(image: ImageLike) -> Image.Image | Deep:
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
    low, high, is_float = float(array.min()), float(array.max()), array.dtype.kind == "f"
    if is_float and not low >= -UNDERSHOOT * high:
        raise UnreadableError("it has negative or NaN values; pass pixels that are not normalised")
    if not is_float and array.dtype.itemsize != 2 and low >= 0 and high <= 255:
        return Image.fromarray(array.astype(np.uint8, copy=False))
    return Deep((array.shape[1], array.shape[0]), lambda: array)


def orientation(picture: Image.Image | Deep) -> int:
    """`ImageOps.exif_transpose` also writes the EXIF back, and fails on any odd tag in it."""
    if isinstance(picture, Deep):
        return turn if (turn := picture.orientation()) in TURNS else 1
    with suppress(Exception):  # A viewer shows a photo whose EXIF is beyond reading too.
        if (value := picture.getexif().get(ExifTags.Base.Orientation)) in TURNS:
            return int(value)
    return 1


def _as_shown(given: Image.Image, orientation: int, may_be_mask: bool) -> Image.Image:
    picture, turn = given, TURNS.get(orientation)
    profile = picture.info.get("icc_profile")
    if picture.has_transparency_data:
        layer = picture if picture.mode == "RGBA" else picture.convert("RGBA")
        picture = Image.new("RGB", layer.size, "black" if _is_white_art(layer) else "white")
        picture.paste(layer, mask=layer)
    if may_be_mask and picture.mode in ("L", "RGB") and np.max(picture.getextrema()) == 1:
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


def _is_white_art(layer: Image.Image) -> bool:
    greys = layer.convert("L").histogram(layer.getchannel("A"))
    is_pale = sum(greys[PALE:]) > MOST_PALE * sum(greys)
    return is_pale and sum(greys) < MOST_OPAQUE * math.prod(layer.size)


def short(content: str) -> str:
    """Return as much of a content hash as a model keeps of each image that it trained on."""
    return content[:16]
