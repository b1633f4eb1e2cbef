"""The enrolled photos of one revision, class by class."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fewvit.answering.nearest import Cloud
from fewvit.arrays import unit
from fewvit.heads.memory import Memory, project
from fewvit.heads.ranking import searchable
from fewvit.store.connection import LazyReader
from fewvit.store.reader import Reader
from fewvit.store.schema import DamageError, Photo
from fewvit_episodes.sampler import positions

REMEMBERED_VALUES = 2**25


@dataclass
class Album:
    """One class's photos, in order of content."""

    photos: Sequence[Photo]
    embeddings: np.ndarray
    memory: Memory

    @cached_property
    def located(self) -> Cloud:
        """Where the photos lie under the memory's metric."""
        return Cloud(searchable(self.memory, project(self.memory, self.embeddings)))

    @cached_property
    def directions(self) -> Cloud:
        return Cloud(unit(self.embeddings))


class Albums:
    """Each class is read when it is asked for, and remembered up to a limit."""

    def __init__(self, memory: Memory) -> None:
        self._memory, self._known = memory, dict[int, Album]()
        self._remembered, self._whole = 0, False

    def read_ahead(self, reader: Reader) -> None:
        """Hold all of a small index, so that no answer needs the file again."""
        if self._whole or not reader.is_small:
            return
        known = self._read(reader, list(reader.photos()))
        sizes = {class_id: len(album.photos) for class_id, album in known.items()}
        if sizes != {owner.id: owner.photos for owner in reader.classes()}:
            raise DamageError("its photos and its classes disagree")
        self._known, self._whole = known, True

    def of(self, read: LazyReader, class_ids: Collection[int]) -> list[Album]:
        known = self._known  # Another thread may swap it, but none takes anything out of it.
        if missing := [class_id for class_id in class_ids if class_id not in known]:
            owners = read().classes_numbered(missing)
            photos = [photo for owner in owners for photo in read().photos_of(owner)]
            known.update(self._read(read(), photos))
            self._remembered += len(photos) * read().manifest.build.dimensions
            if self._remembered > REMEMBERED_VALUES:
                self._known, self._remembered = {}, 0
        return [known[class_id] for class_id in class_ids]

    def _read(self, reader: Reader, photos: list[Photo]) -> dict[int, Album]:
        photos.sort(key=lambda photo: photo.hash)
        vectors = reader.vectors([photo.id for photo in photos])[:, 0]
        return {
            class_id: Album([photos[row] for row in rows], vectors[rows], self._memory)
            for class_id, rows in positions(photo.class_id or 0 for photo in photos).items()
        }
