"""The samples of deep PNG and TIFF files, which Pillow would cut to 8 bits or refuse."""

import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import IO, TYPE_CHECKING

import numpy as np
from PIL import ExifTags, Image

from fewvit.images.levels import Extent

if TYPE_CHECKING:
    from tifffile import TiffPage

TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = range(3)  # As TIFF numbers them.
COMPRESSIONS = {1, 5, 8, 32773, 32946, 34925, 50000}  # None, LZW, Deflate, PackBits, LZMA and Zstd.
MOST_PAGES = 64  # A page with its smaller copies has fewer.
LARGEST_THUMBNAIL = 256  # Unless it has the page's shape, as the levels of a pyramid do.
PNG_DEPTH = 24  # Where its header has the bits of a sample.


@dataclass
class Deep:
    """A deep image whose header has been read."""

    size: tuple[int, int]  # The width and the height, as it is stored.
    load: Callable[[], np.ndarray]  # Gives (height, width), or (height, width, channels).
    orientation: Callable[[], int] = lambda: 1  # A PNG must be decoded to tell.
    profile: bytes | None = None
    cost: int = 1  # It takes so many times the memory of an ordinary image.


def is_deep_png(file: IO[bytes]) -> bool:
    file.seek(PNG_DEPTH)
    return file.read(1) == b"\x10"


def png_samples(file: IO[bytes]) -> np.ndarray:
    import imagecodecs

    file.seek(0)
    return imagecodecs.png_decode(file.read())


def open_tiff(file: IO[bytes], by_pillow: bool) -> Image.Image | Deep:
    page = _only_page(file)
    is_deep = not by_pillow and (page.bitspersample > 8 or page.dtype == np.int8)
    if not (is_deep and page.photometric <= RGB and page.compression in COMPRESSIONS):
        file.seek(0)
        picture = Image.open(file, formats=["TIFF"])
        picture.seek(page.index)
        return picture
    bands = page.samplesperpixel - _has_alpha(page)
    is_picture = bands in (1, 3) or (bands == 4 == page.samplesperpixel and page.photometric == RGB)
    if not is_picture or page.dtype is None or page.dtype.kind == "c":
        raise ValueError("it is neither grey nor RGB. Save the bands that show the class as RGB")
    size = page.imagewidth, page.imagelength
    held = max(page.nbytes, math.prod(page.chunks) * page.dtype.itemsize)  # A tile may overhang.
    orientation = page.tags.valueof(ExifTags.Base.Orientation, 1)
    cost = math.ceil(held / 4 / math.prod(size))
    return Deep(size, partial(_samples_of, page), lambda: int(orientation), page.iccprofile, cost)


def as_tiff(samples: np.ndarray, profile: bytes | None) -> bytes:
    import tifffile

    channels, stream = np.atleast_3d(samples).shape[2], io.BytesIO()
    tifffile.imwrite(
        stream,
        samples,
        photometric="rgb" if channels > 2 else "minisblack",
        planarconfig="contig" if channels > 1 else None,
        extrasamples=["unassalpha"] if channels in (2, 4) else None,
        compression="zlib",
        predictor=True,
        iccprofile=profile,
        metadata=None,
    )
    return stream.getvalue()


def _only_page(file: IO[bytes]) -> "TiffPage":
    import tifffile

    file.seek(0)
    tiff = tifffile.TiffFile(file, is_lsm=False, is_ndpi=False, is_scanimage=False)
    pages = [page.aspage() for page in islice(tiff.pages, MOST_PAGES)]
    if not pages:
        raise ValueError("it is a TIFF with no page")
    main = max(pages, key=lambda page: (not page.is_mask, page.imagewidth * page.imagelength))
    if main.imagedepth > 1 or not all(page is main or _is_extra(page, main) for page in pages):
        raise ValueError("it is a TIFF of several pages. Save each page as a file of its own")
    return main


def _is_extra(page: "TiffPage", main: "TiffPage") -> bool:
    """Whether it is a thumbnail or a mask. Not every program marks those."""
    across, down = page.imagewidth / main.imagewidth, page.imagelength / main.imagelength
    is_tiny = max(page.imagewidth, page.imagelength) <= LARGEST_THUMBNAIL
    is_copy = max(across, down) <= 0.51 and (is_tiny or math.isclose(across, down, rel_tol=0.05))
    return page.is_reduced or page.is_mask or is_copy


def _has_alpha(page: "TiffPage") -> bool:
    """A fourth band may as well be infrared."""
    return any(page.extrasamples[-1:])


def _samples_of(page: "TiffPage") -> np.ndarray:
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (planes, height, width, channels)
    samples = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
    samples = samples if _has_alpha(page) else samples[..., :3]
    if page.photometric == WHITE_IS_ZERO:
        grey = samples[..., 0]
        black = Extent.of(grey).usual_white if grey.dtype.kind == "f" else 2**page.bitspersample - 1
        grey[:] = ~grey if grey.dtype.kind == "i" else black - grey
    return samples[..., 0] if samples.shape[2] == 1 else samples
