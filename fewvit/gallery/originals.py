"""Getting an enrolled photo's image back: from where it was, or from its kept copy."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from fewvit.encoders.embedding import hash_of
from fewvit.errors import FewvitError, listing, plural
from fewvit.gallery.photos import file_at
from fewvit.images.sources import Crop, cropped
from fewvit.progress import counted
from fewvit.store.connection import reading
from fewvit.store.schema import Photo
from fewvit.threads import in_threads

COPIES_AT_ONCE = 32  # Reading holds off writers.
MOST_NAMED = 100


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
