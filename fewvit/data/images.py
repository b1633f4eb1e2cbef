"""Any image -> the upright sRGB picture that a viewer would show."""

import hashlib
import io
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fewvit.data.example import ImageLike, path_of
from fewvit.data.folders import SUFFIXES
from fewvit.errors import FewvitError, first_line
from fewvit.system.files import PathLike

MAX_PIXELS = 300_000_000
THUMBNAIL = 96
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "JPEG2000", "PPM")
HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
CHANGED = "it changed while it was being read"

# Pillow's own limit is global, and lower than a phone's photos.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


class UnreadableError(FewvitError):
    """One image cannot be read. The message is the cause, without the name."""


class OversizedError(UnreadableError):
    kind = "too large"


def content_hash(image: ImageLike) -> str:
    """Return the SHA-256 of a file's bytes, or of the pixels of an image in memory."""
    if isinstance(image, bytes):
        return hashlib.sha256(image).hexdigest()
    if (path := path_of(image)) is None:
        picture = open_image(image)
        return hashlib.sha256(str(picture.size).encode() + picture.tobytes()).hexdigest()
    try:
        if not stat.S_ISREG(Path(path).stat().st_mode):
            raise UnreadableError("not an ordinary file")
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (OSError, ValueError) as error:
        raise UnreadableError(getattr(error, "strerror", None) or first_line(error)) from None


def verified_bytes(file: PathLike | bytes, content: str) -> bytes:
    """Read a file whose hash was taken earlier."""
    try:
        data = file if isinstance(file, bytes) else Path(file).read_bytes()
    except OSError as error:
        raise UnreadableError(error.strerror or first_line(error)) from None
    if content_hash(data) != content:
        raise UnreadableError(CHANGED)
    return data


def open_image(image: ImageLike, at_least: int | None = None) -> Image.Image:
    """Decode an image. A JPEG is decoded smaller, but with sides of `at_least` pixels."""
    with _opened(image, at_least) as picture:
        return _as_shown(picture)


def count_pixels(image: ImageLike) -> int:
    """Read only a file's header, so that a program can refuse a large image before decoding it."""
    with _opened(image) as picture:
        return picture.width * picture.height


@contextmanager
def _opened(image: ImageLike, at_least: int | None = None) -> Iterator[Image.Image]:
    try:
        if path_of(image) is None and not isinstance(image, bytes):
            yield image if isinstance(image, Image.Image) else _from_array(image)
            return
        with io.BytesIO(image) if isinstance(image, bytes) else Path(image).open("rb") as file:
            picture = Image.open(file, formats=_formats(file.read(12)))
            if picture.width * picture.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if at_least:
                picture.draft(None, (at_least, at_least))
            yield picture
    except UnreadableError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise OversizedError(f"over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except UnidentifiedImageError:
        raise UnreadableError("not an image, or in a format that fewvit does not read") from None
    except Exception as error:  # Decoders raise many kinds on damaged files.
        raise UnreadableError(getattr(error, "strerror", None) or first_line(error)) from None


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
                "HEIC needs the extra fewvit[heic], which is: pip install pillow-heif"
            ) from None
        register_heif_opener()
    if not start.startswith((b"\xff\xd8", b"\x89PNG")):
        Image.init()
    else:
        Image.preinit()
    return [name for name in (*FORMATS, *["HEIF"] * heic) if name in Image.OPEN]


def _from_array(image: ImageLike) -> Image.Image:
    is_tensor = hasattr(image, "detach")
    array = np.asarray(image.detach().cpu() if is_tensor else image)
    channels = (1, 3, 4)
    if array.ndim == 3 and array.shape[0] in channels and (is_tensor or array.shape[2] > 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    shaped = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in channels)
    if not shaped or not array.size or array.dtype.kind not in "buif":
        raise UnreadableError(f"not an image: a {type(image).__name__} of shape {array.shape}")
    if not array.min() >= 0:
        raise UnreadableError("it has negative or NaN values; pass pixels that are not normalised")
    return Image.fromarray(_eight_bits(array))


def _eight_bits(array: np.ndarray) -> np.ndarray:
    """Scale deep pixels by the smallest usual range that holds them: files rarely state it."""
    if array.dtype == np.uint8:
        return array
    values = np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0, copy=False)
    peak = float(values.max())
    if array.dtype.kind in "fb" and peak < 2:
        white = 1.0
    else:
        white = next((top for top in (255, 4095, 65535) if peak <= top), peak)
    return (values * (255 / white)).round().clip(0, 255).astype(np.uint8)


def _as_shown(picture: Image.Image) -> Image.Image:
    picture.load()
    profile = picture.info.get("icc_profile")
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith(("I", "F")):
        picture = Image.fromarray(_eight_bits(np.asarray(picture)))
    if picture.has_transparency_data:
        layer = picture.convert("RGBA")
        picture = Image.new("RGB", layer.size, "white")
        picture.paste(layer, mask=layer)
    if profile and picture.mode in ("RGB", "CMYK"):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError, OSError):  # Viewers ignore a broken profile too.
            srgb = ImageCms.createProfile("sRGB")
            managed = ImageCms.profileToProfile(
                picture, io.BytesIO(profile), srgb, outputMode="RGB"
            )
            picture = managed or picture
    picture = picture if picture.mode == "RGB" else picture.convert("RGB")
    picture.info = {}
    return picture


def short(content: str) -> str:
    """Return as much of a content hash as a model keeps of each image that it trained on."""
    return content[:16]
