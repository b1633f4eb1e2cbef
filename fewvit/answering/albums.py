"""The enrolled photos of one revision, class by class."""

from collections.abc import Collection, Iterable
from functools import cached_property

import numpy as np

from fewvit.answering.nearest import Cloud
from fewvit.arrays import unit
from fewvit.heads.memory import Memory, project
from fewvit.heads.ranking import searchable
from fewvit.store.connection import LazyReader
from fewvit.store.reader import Reader
from fewvit.store.schema import DamageError, Photo, from_blobs

MOST_PHOTOS = 25_000  # Up to here, reading them all takes about a quarter of a second.
MOST_VALUES = 2**24
REMEMBERED_VALUES = 2**25


class Album:
    """One class's photos, in order of content."""

    def __init__(self, photos: Iterable[Photo], memory: Memory, width: int) -> None:
        self.photos = sorted(photos, key=lambda photo: (photo.hash, photo.box))
        self._memory, self._width = memory, width

    @property
    def embeddings(self) -> np.ndarray:
        return from_blobs((photo.embedding for photo in self.photos), self._width)

    @cached_property
    def located(self) -> Cloud:
        """Where the photos lie under the memory's metric."""
        return Cloud(searchable(self._memory, project(self._memory, self.embeddings)))

    @cached_property
    def directions(self) -> Cloud:
        return Cloud(unit(self.embeddings))


class Albums:
    """Albums are read when they are asked for, and remembered up to a limit."""

    def __init__(self, memory: Memory, width: int) -> None:
        self._memory, self._width = memory, width
        self._known: dict[int, Album] = {}
        self._remembered, self._whole = 0, False

    def read_ahead(self, reader: Reader) -> None:
        """Hold all of a small index, so that no answer needs the file again."""
        if self._whole or not is_small(reader):
            return
        self._known = {
            class_id: Album(photos, self._memory, self._width)
            for class_id, photos in photos_by_class(reader).items()
        }
        self._whole = True

    def of(self, read: LazyReader, class_ids: Collection[int]) -> list[Album]:
        known = self._known  # Another thread may swap it, but none takes anything out of it.
        if missing := [class_id for class_id in class_ids if class_id not in known]:
            for owner in read().classes_numbered(missing):
                known[owner.id] = Album(read().photos_of(owner), self._memory, self._width)
                self._remembered += owner.photos * self._width
            if self._remembered > REMEMBERED_VALUES:
                self._known, self._remembered = {}, 0
        return [known[class_id] for class_id in class_ids]


def is_small(reader: Reader) -> bool:
    photos = reader.count("photos")
    return photos <= MOST_PHOTOS and photos * reader.manifest.build.dimensions <= MOST_VALUES


def photos_by_class(reader: Reader) -> dict[int, list[Photo]]:
    found: dict[int, list[Photo]] = {}
    for photo in reader.photos():
        found.setdefault(photo.class_id or 0, []).append(photo)
    sizes = {class_id: len(photos) for class_id, photos in found.items()}
    if sizes != {owner.id: owner.photos for owner in reader.classes()}:
        raise DamageError("its photos and its classes disagree")
    return found
