"""The copies that an index keeps, and getting a photo back from those or from where it was."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO

from PIL import Image

from fewvit.answering.live import LiveIndex
from fewvit.datasets.examples import Example
from fewvit.encoders.ensemble import Embedded, hash_of
from fewvit.errors import FewvitError, listing, plural
from fewvit.files import explaining_writes
from fewvit.gallery.photos import file_at
from fewvit.images.decoding import UnreadableError, encoded, open_image, verified_bytes
from fewvit.images.sources import Crop, ImageLike, cropped, path_of
from fewvit.progress import counted
from fewvit.store.connection import reading
from fewvit.store.schema import Photo
from fewvit.threads import in_threads

WHOLE_UP_TO = 512 * 2**10  # Bytes.
SHORT_SIDE = 768  # Pixels. A model of 512 pixels reads a photo at this size.
QUALITY = 90
COPIES_AT_ONCE = 32  # Reading holds off writers.
MOST_NAMED = 100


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


def find_originals(index: Path, photos: Sequence[Photo]) -> dict[str, Path | Crop]:
    """Return, by hash, the files or boxes that still have the content that was enrolled."""

    def find(photo: Photo) -> tuple[str, Path | Crop | None]:
        places = [file_at(photo.location)] if photo.location else []
        # The path as it was given serves if the folder has moved, with or without the index.
        for place in dict.fromkeys([*places, Path(photo.path), index.parent / photo.path]):
            if hash_of(image := cropped(place, photo.box)).hash == photo.hash:
                return photo.hash, image
        return photo.hash, None

    found = in_threads(find, counted("Finding the photos", photos))
    return {content: place for content, place in found if place}


def kept_copies(index: Path, photos: Iterable[Photo]) -> Iterator[tuple[Photo, bytes | None]]:
    rest = iter(photos)
    while some := list(islice(rest, COPIES_AT_ONCE)):
        with reading(index) as reader:
            copies = [reader.copy(photo) for photo in some]
        yield from zip(some, copies, strict=True)


def require_none_missing(index: Path, missing: Sequence[Photo]) -> None:
    if missing:
        raise FewvitError(
            f"{index} has no copy of {plural(len(missing), 'photo')}, and the original is gone or "
            f"has changed:\n  {name_each(missing)}\nNothing was written. Put them back, show "
            "`fewvit index sync` where they are now, or take them out with `fewvit index drop`."
        )


def name_each(photos: Sequence[Photo]) -> str:
    return listing([f"{photo.id}  {photo.path}" for photo in photos], MOST_NAMED, "\n  ")


@contextmanager
def intake(
    index: LiveIndex, enrolling: bool, keep_photos: bool = False
) -> Iterator[Callable[[Sequence[Example]], Iterator[Embedded]]]:
    """Yield what embeds photos for an index to keep. Store the results before the block ends."""
    build = index.manifest().build

    def take_in(examples: Sequence[Example]) -> Iterator[Embedded]:
        if images := [example.image for example in examples]:  # Or no model need be loaded.
            ensemble = index.ensemble(build).with_views(build.extra_views * enrolling)
            yield from copier.attach(images, ensemble.embed(images))

    with copying(index.path, build.keep_photos or keep_photos) as copier:
        yield take_in
