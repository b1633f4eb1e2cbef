"""The enrolled photos of one revision, class by class, and the nearest of them to a query.

Matrix products only narrow the field. Plain differences decide, since their rounding does not
depend on which other queries were asked.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fewvit.arrays import in_blocks, squared_lengths, unit
from fewvit.heads.memory import Memory, project
from fewvit.heads.ranking import searchable
from fewvit.store.connection import LazyReader
from fewvit.store.reader import Reader
from fewvit.store.schema import DamageError, Photo
from fewvit_episodes.sampler import positions

SCORES_AT_ONCE = 2**20
FEW_PAIRS = 32  # For so few, the differences alone are quicker.
ROUNDING = 1e-5  # More than a float32 product is off by, as a share of the squared lengths.
REMEMBERED_VALUES = 2**25


class Points:
    def __init__(self, points: np.ndarray) -> None:
        self.points, self._halves = points, squared_lengths(points) / 2

    def closest(self, queries: np.ndarray) -> np.ndarray:
        """Return the row of each query's closest point. The first of equals wins."""
        if len(queries) * len(self.points) <= FEW_PAIRS:
            return distances(self.points, queries[:, None]).argmin(1)
        blocks = in_blocks(queries, max(1, SCORES_AT_ONCE // len(self.points)))
        return np.concatenate(list(map(self._closest, blocks)))

    def _closest(self, queries: np.ndarray) -> np.ndarray:
        scores = queries @ self.points.T - self._halves
        floors = scores.max(1) - ROUNDING * (2 * self._halves.max() + squared_lengths(queries))
        rows, are_rivals = scores.argmax(1), scores >= floors[:, None]
        for query in np.flatnonzero(are_rivals.sum(1) > 1):  # Too close to call.
            rivals = np.flatnonzero(are_rivals[query])
            rows[query] = rivals[distances(self.points[rivals], queries[query]).argmin()]
        return rows


def closest_among(
    sets: Sequence[Points], choices: np.ndarray, queries: np.ndarray
) -> list[tuple[int, int]]:
    """Return the set and the row of each query's closest point, among its `choices` of sets."""
    gaps, rows = np.empty(choices.shape), np.empty(choices.shape, int)
    for number, places in positions(choices.ravel().tolist()).items():
        own = queries[np.array(places) // choices.shape[1]]
        rows.flat[places] = found = sets[number].closest(own)
        gaps.flat[places] = distances(sets[number].points[found], own)
    winners = np.arange(len(queries)), gaps.argmin(1)
    return list(zip(choices[winners].tolist(), rows[winners].tolist(), strict=True))


def distances(points: np.ndarray, queries: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(points - queries).sum(-1))


@dataclass
class Exemplars:
    """One class's photos, in order of content."""

    photos: Sequence[Photo]
    embeddings: np.ndarray
    memory: Memory

    @cached_property
    def located(self) -> Points:
        """Where the photos lie under the memory's metric."""
        return Points(searchable(self.memory, project(self.memory, self.embeddings)))

    @cached_property
    def directions(self) -> Points:
        return Points(unit(self.embeddings))


class ExemplarCache:
    """Each class is read when it is asked for, and remembered up to a limit."""

    def __init__(self, memory: Memory) -> None:
        self._memory, self._known = memory, dict[int, Exemplars]()
        self._remembered, self._whole = 0, False

    def read_ahead(self, reader: Reader) -> None:
        """Hold all of a small index, so that no answer needs the file again."""
        if self._whole or not reader.is_small:
            return
        known = self._read(reader, list(reader.photos()))
        sizes = {class_id: len(own.photos) for class_id, own in known.items()}
        if sizes != {owner.id: owner.photos for owner in reader.classes()}:
            raise DamageError("its photos and its classes disagree")
        self._known, self._whole = known, True

    def of(self, read: LazyReader, class_ids: Collection[int]) -> list[Exemplars]:
        known = self._known  # Another thread may swap it, but none takes anything out of it.
        if missing := [class_id for class_id in class_ids if class_id not in known]:
            owners = read().classes_numbered(missing)
            photos = [photo for owner in owners for photo in read().photos_of(owner)]
            known.update(self._read(read(), photos))
            self._remembered += len(photos) * read().manifest.build.dimensions
            if self._remembered > REMEMBERED_VALUES:
                self._known, self._remembered = {}, 0
        return [known[class_id] for class_id in class_ids]

    def _read(self, reader: Reader, photos: list[Photo]) -> dict[int, Exemplars]:
        photos.sort(key=lambda photo: photo.hash)
        vectors = reader.vectors([photo.id for photo in photos])[:, 0]
        return {
            class_id: Exemplars([photos[row] for row in rows], vectors[rows], self._memory)
            for class_id, rows in positions(photo.class_id or 0 for photo in photos).items()
        }
