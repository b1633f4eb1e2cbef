"""Getting photos back, from where they were enrolled or from their kept copies."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from fewvit.arrays import in_blocks
from fewvit.datasets.problems import Cause, Grade, Problem
from fewvit.encoders.ensemble import hash_of
from fewvit.errors import FewvitError, listing, plural
from fewvit.gallery.photos import file_at
from fewvit.images.decoding import UnreadableError, verified_bytes
from fewvit.images.sources import Crop, cropped
from fewvit.progress import counted
from fewvit.store.connection import reading
from fewvit.store.reader import Reader
from fewvit.store.schema import Photo, Role
from fewvit.threads import in_threads

COPIES_AT_ONCE = 32  # Reading holds off writers.
MOST_NAMED = 100
ROLES: tuple[Role, ...] = (
    "enrolled",
    "calibration",
    "inbox",
    "unlabelled",
    "dropped",
    "dropped unlabelled",
)
GONE = "with no copy, whose original is gone or has changed"
LOSSES: dict[Role, Cause] = {
    "calibration": Cause(
        "calibration photo",
        GONE,
        "To carry the calibration over whole, put each back first",
        outcome="Another model must do without",
    ),
    "unlabelled": Cause(
        "unlabelled photo", GONE, "", Grade.REMARK, "Another model must do without"
    ),
    "dropped": Cause("dropped photo", GONE, "", Grade.REMARK, "Undo will not bring back"),
}


class Originals:
    """Where each photo of an index can be had."""

    def __init__(self, index: Path) -> None:
        self._index = index
        self.files: dict[str, Path | Crop] = {}  # By the photo's hash, as are the next two.
        self.copied: set[str] = set()  # Only the kept copy is left.
        self.lost: set[str] = set()

    def find(self, photos: Sequence[Photo]) -> None:
        """Stop if an enrolled photo cannot be had."""
        known = self.files.keys() | self.copied | self.lost
        new = [photo for photo in photos if photo.hash not in known]
        self.files |= find_files(self._index, new)
        for photo, copy in kept_copies(self._index, (p for p in new if p.hash not in self.files)):
            (self.copied if copy else self.lost).add(photo.hash)
        if missing := self._lost_among(photos, "enrolled"):
            raise FewvitError(
                f"{self._index} has no copy of {plural(len(missing), 'photo')}, and the original "
                f"is gone or has changed:\n  {name_each(missing)}\nNothing was written. Put them "
                "back, show `fewvit index sync` where they are now, or take them out with "
                "`fewvit index drop`."
            )

    def losses(self) -> list[Problem]:
        """Return what another model would have to do without."""
        with reading(self._index) as reader:
            photos = all_photos(reader)
        self.find(photos)
        return [
            Problem(cause, f"{photo.id}  {photo.path}")
            for role, cause in LOSSES.items()
            for photo in self._lost_among(photos, role)
        ]

    def content_of(self, photo: Photo) -> bytes:
        if place := self.files.get(photo.hash):
            try:
                return verified_bytes(place, photo.hash)
            except UnreadableError as error:
                raise FewvitError(f"Cannot read {photo.path}: {error}. Try again.") from None
        ((_, copy),) = kept_copies(self._index, [photo])
        if copy is None:
            raise FewvitError(
                f"Photo {photo.id} was erased from {self._index} meanwhile. Try again."
            )
        return copy

    def _lost_among(self, photos: Sequence[Photo], role: Role) -> list[Photo]:
        return [photo for photo in photos if photo.role == role and photo.hash in self.lost]


def all_photos(reader: Reader) -> list[Photo]:
    return [photo for role in ROLES for photo in reader.photos(role)]


def kept_copies(index: Path, photos: Iterable[Photo]) -> Iterator[tuple[Photo, bytes | None]]:
    for some in in_blocks(list(photos), COPIES_AT_ONCE):
        with reading(index) as reader:
            copies = [reader.copy(photo) for photo in some]
        yield from zip(some, copies, strict=True)


def name_each(photos: Sequence[Photo]) -> str:
    return listing([f"{photo.id}  {photo.path}" for photo in photos], MOST_NAMED, "\n  ")


def find_files(index: Path, photos: Sequence[Photo]) -> dict[str, Path | Crop]:
    """Return, by hash, the files or boxes that still have the content that was enrolled."""

    def find(photo: Photo) -> tuple[str, Path | Crop | None]:
        for place in filter(os.path.isfile, _places_of(photo, index)):
            if hash_of(image := cropped(place, photo.box)).hash == photo.hash:
                return photo.hash, image
        return photo.hash, None

    found = in_threads(find, counted("Finding the photos", photos))
    return {content: place for content, place in found if place}


def _places_of(photo: Photo, index: Path) -> Iterator[Path]:
    """After its own place, try near the index and here, in case its folder has moved."""
    file = file_at(photo.location) if photo.location else Path(photo.path)
    yield file
    for length in range(1, len(file.parts) + 1):
        for folder in (index.parent, index.parent.parent, Path()):
            yield folder.joinpath(*file.parts[-length:])
