"""The copies that an index keeps, and getting photos back from those or from where they were."""

import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from PIL import Image

from fewvit.answering.live import LiveIndex
from fewvit.arrays import in_blocks
from fewvit.datasets.discovery import LABEL_FILE
from fewvit.datasets.examples import Example
from fewvit.datasets.filing import ClassFolders
from fewvit.encoders.ensemble import Embedded, hash_of
from fewvit.errors import FewvitError, listing, log, plural
from fewvit.files import explaining_writes, write_whole
from fewvit.gallery.photos import file_at
from fewvit.images.decoding import UnreadableError, encoded, open_image, suffix_of, verified_bytes
from fewvit.images.sources import Crop, ImageLike, caption_of, cropped, path_of
from fewvit.outputs import is_empty_folder, locked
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
    for some in in_blocks(list(photos), COPIES_AT_ONCE):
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


def extract(index: Path, out: Path) -> int:
    with locked(out):
        if out.exists() and not is_empty_folder(out):
            raise FewvitError(f"{out} exists, and is not an empty folder. Choose another name.")
        with reading(index) as reader:
            labels, photos = {row.id: row.label for row in reader.classes()}, list(reader.photos())
        originals = find_originals(index, photos)
        copies = kept_copies(index, (photo for photo in photos if photo.hash not in originals))
        require_none_missing(index, [photo for photo, copy in copies if copy is None])
        folders, rows = ClassFolders(out, reserved=[LABEL_FILE]), []
        folders_suffice = True
        for photo in counted("Extracting", photos):
            image, label = _image_of(index, photo, originals), labels[photo.class_id or 0]
            file = folders.put(label, _name_for(photo, image), image).relative_to(out)
            rows.append({"file": file.as_posix(), "label": label, "group": photo.group})
            folders_suffice &= file.parent.as_posix() == label and not photo.group
        if not folders_suffice:
            write_whole(out / LABEL_FILE, json.dumps(rows, indent=1, ensure_ascii=False).encode())
            log.warning(
                f"Folders alone cannot hold these labels and groups, so {out / LABEL_FILE} lists "
                "them. fewvit reads that file instead of the folders, unless you delete it."
            )
    return len(photos)


def _image_of(index: Path, photo: Photo, originals: dict[str, Path | Crop]) -> bytes:
    if place := originals.get(photo.hash):
        try:
            return verified_bytes(place, photo.hash)
        except UnreadableError as error:
            raise FewvitError(f"Cannot read {caption_of(place)}: {error}. Extract again.") from None
    ((_, copy),) = kept_copies(index, [photo])
    if copy is None:
        raise FewvitError(f"Photo {photo.id} was erased from {index} meanwhile. Extract again.")
    return copy


def _name_for(photo: Photo, image: bytes) -> str:
    """Keep its own name, with a suffix that fits what was kept."""
    if photo.path.startswith("sha256:"):
        return f"{photo.id}{suffix_of(image)}"
    given = file_at(photo.location) if photo.location else Path(photo.path)
    return given.stem + suffix_of(image, given.suffix)
