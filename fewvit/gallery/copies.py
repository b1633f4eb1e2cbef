"""The copies that `--keep-photos` stores, from which a photo can be embedded again."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from PIL import Image

from fewvit.encoders.embedding import Embedded
from fewvit.files import explaining_writes
from fewvit.images.decoding import UnreadableError, encoded, open_image, verified_bytes
from fewvit.images.sources import ImageLike, path_of
from fewvit.threads import in_threads

WHOLE_UP_TO = 512 * 2**10  # Bytes.
SHORT_SIDE = 768  # Pixels. A model of 512 pixels reads a photo at this size.
QUALITY = 90


def copy_of(image: ImageLike, content: str) -> bytes:
    """Return a small file as it is, and a large one as a smaller JPEG."""
    is_encoded = isinstance(image, bytes) or path_of(image) is not None
    whole = verified_bytes(image, content) if is_encoded else encoded(open_image(image), "PNG")
    if len(whole) <= WHOLE_UP_TO:
        return whole
    picture = open_image(whole, at_least=SHORT_SIDE)
    if (scale := SHORT_SIDE / min(picture.size)) < 1:
        size = round(picture.width * scale), round(picture.height * scale)
        picture = picture.resize(size, Image.Resampling.LANCZOS)
    return min(whole, encoded(picture, "JPEG", quality=QUALITY, subsampling=0), key=len)


class Copier:
    """It holds copies in a nameless file until they are stored, since they may be gigabytes."""

    def __init__(self, spool: IO[bytes] | None, index: Path) -> None:
        self._spool, self._index = spool, index

    def attach(
        self, images: Sequence[ImageLike], results: Iterable[Embedded]
    ) -> Iterator[Embedded]:
        """Give each image's result its `copy`, if copies are kept."""
        if (spool := self._spool) is None:
            yield from results
            return
        for result, copy in in_threads(_with_copy, zip(images, results, strict=True)):
            with explaining_writes(self._index):
                result.copy = partial(_read, spool, spool.seek(0, os.SEEK_END), spool.write(copy))
                spool.flush()
            yield result


@contextmanager
def copying(index: Path, keep_photos: bool) -> Iterator[Copier]:
    """The copies can be read until the block ends."""
    if not keep_photos:
        yield Copier(None, index)
        return
    with ExitStack() as stack:
        with explaining_writes(index):
            spool = stack.enter_context(tempfile.TemporaryFile(dir=index.parent))
        yield Copier(spool, index)


def _with_copy(pair: tuple[ImageLike, Embedded]) -> tuple[Embedded, bytes]:
    image, result = pair
    try:
        return result, b"" if result.error else copy_of(image, result.hash)
    except UnreadableError as error:
        result.error = str(error)
        return result, b""


def _read(spool: IO[bytes], start: int, length: int) -> bytes:
    spool.seek(start)
    return spool.read(length)
