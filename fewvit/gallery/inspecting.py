"""Deriving each class's memory of patches, and its limit, from the patches of its photos.

The first photos of a class keep all their patches, so that any of them can be held out, moved or
dropped. A later one keeps only those that are new to the class.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fewvit.answering.inspecting import patch_distances, worst_of
from fewvit.calibration.calibration import Calibration
from fewvit.calibration.limits import LEAST_DISTANCE, distance_of, limit_for
from fewvit.encoders.cache import digest
from fewvit.encoders.ensemble import Embedded
from fewvit.encoders.inspector import Patches, directions_of
from fewvit.gallery.coreset import coreset, novel
from fewvit.heads.ranking import PATCHES
from fewvit.heads.support import Support
from fewvit.store.patches import (
    PatchMemory,
    classes_with_patches,
    read_patch_memory,
    write_patch_memories,
)
from fewvit.store.reader import Reader
from fewvit.store.schema import Photo
from fewvit.store.writer import Writer
from fewvit_episodes.sampler import group_keys, positions

WHOLE_PATCHES, FEWEST_WHOLE = 48_000, 12  # A class keeps photos whole until it has both.
MEMORY_PHOTOS, LARGEST_MEMORY = 6, 12_000  # It has so many photos' worth of patches, up to this.
ENOUGH_PROBES = 20  # Of a class, to set its limit without the enrolled photos.


class Good(NamedTuple):
    """The patches of an enrolled photo."""

    photo: Photo
    group: Hashable
    patches: Patches


@dataclass(frozen=True)
class Parts:
    """The patches that a fit starts from."""

    photos: Sequence[Photo]  # The enrolled ones.
    fresh: Mapping[int, Patches]  # Those that are not stored yet, by the photo's id.
    stored: Callable[[Photo], Patches | None] = lambda photo: None
    memories: Mapping[int, PatchMemory] = field(default_factory=dict)  # As last fitted, by class.

    def of(self, photo: Photo) -> Patches | None:
        """A probe has none if it was of no use when the index was last rebuilt."""
        return self.fresh.get(photo.id) or self.stored(photo)


def fresh_patches(images: Mapping[int, Embedded]) -> dict[int, Patches]:
    return {number: image.patches for number, image in images.items() if image.patches}


def read_memories(reader: Reader) -> dict[int, PatchMemory]:
    return {each: read_patch_memory(reader, each) for each in classes_with_patches(reader)}


class Inspection:
    """It goes by the `support` for its groups, and is told which class wins for each probe."""

    def __init__(
        self,
        parts: Parts,
        support: Support,
        ids: np.ndarray,
        winners: Mapping[Photo, int],
        keep: float,
    ) -> None:
        self._parts, self._winners, self._keep = parts, winners, keep
        self._kept: dict[Photo, Patches] = {}
        keys = group_keys(len(support.classes), support.groups)
        places = zip(support.hashes, ids[support.classes].tolist(), strict=True)
        groups = {
            (content, class_id): key if isinstance(key, str) else content
            for (content, class_id), key in zip(places, keys, strict=True)
        }
        photos = sorted(parts.photos, key=lambda photo: photo.hash)
        self._memories = {
            class_id: self._memory(
                class_id, {photos[r]: groups[photos[r].hash, class_id] for r in rows}
            )
            for class_id, rows in positions(photo.class_id or 0 for photo in photos).items()
        }
        self._distances = dict(self._judge_probes())
        limits = {class_id: self._limit(class_id) for class_id in self._memories}
        self._limits = {class_id: limit for class_id, limit in limits.items() if limit}

    @property
    def familiarities(self) -> dict[Photo, float]:
        """Of each probe whose winning class has a limit."""
        return {
            probe: 1 - distance / limit
            for probe, distance in self._distances.items()
            if (limit := self._limits.get(self._winners[probe]))
        }

    def in_place_of(self, calibration: Calibration) -> Calibration:
        """Keep what a calibration on the enrolled photos says of naming, and no more."""
        if not self._limits:
            return Calibration(temperature=calibration.temperature, score=PATCHES, keep=self._keep)
        faults = [value for probe, value in self.familiarities.items() if probe.class_id is None]
        return replace(
            calibration,
            kind="enrolled",
            images=sum(len(self._memories[each].distances) for each in self._limits),
            score=PATCHES,
            threshold=0.0,
            unknown_rejected=float(np.mean(np.less(faults, 0))) if faults else None,
        )

    def write(self, writer: Writer) -> None:
        """The photos are stored by now, perhaps under other ids than were planned."""
        for photo, patches in self._kept.items():
            for stored in writer.photos_with(photo.hash, photo.role):
                if stored.class_id == photo.class_id:
                    writer.put_patches(stored.id, patches)
        before = self._parts.memories
        memories = self._memories.items()
        write_patch_memories(writer, {n: None if m is before.get(n) else m for n, m in memories})
        writer.update(limits={str(class_id): limit for class_id, limit in self._limits.items()})

    def _memory(self, class_id: int, groups: Mapping[Photo, str]) -> PatchMemory:
        parts, listed = self._parts, [(photo.hash, group) for photo, group in groups.items()]
        source, before = _bytes_of(digest(listed)), parts.memories.get(class_id)
        is_same = before and np.array_equal(before.source, source)
        if before and is_same and not any(photo.id in parts.fresh for photo in groups):
            return before
        goods = [Good(p, group, own) for p, group in groups.items() if (own := parts.of(p))]
        goods.sort(key=lambda good: good.photo.id in parts.fresh)
        if surplus := _surplus(goods):
            goods = [good for good in goods if good.photo not in surplus]
            whole = {good.photo.hash for good in goods if good.patches.is_whole}
            known = before if before and whole <= {*before.judged} else _fitted(goods, source)
            goods += _reduced(surplus, known)
        self._kept |= {g.photo: g.patches for g in goods if g.photo.id in parts.fresh}
        return _fitted(goods, source)

    def _judge_probes(self) -> Iterator[tuple[Photo, float]]:
        probes = list(self._winners)
        for class_id, rows in positions(self._winners.values()).items():
            memory = directions_of(self._memories[class_id].codes)
            for probe in (probes[row] for row in rows):
                if not (patches := self._parts.of(probe)):
                    continue
                distances = patch_distances(patches.upright, memory)
                if probe.id in self._parts.fresh:
                    self._kept[probe] = patches.only(worst_of(distances))
                yield probe, distance_of(distances)

    def _limit(self, class_id: int) -> float | None:
        """It never lies so low that an enrolled photo would be beyond it."""
        memory = self._memories[class_id]
        won = {p: d for p, d in self._distances.items() if self._winners[p] == class_id}
        good = [distance for probe, distance in won.items() if probe.class_id == class_id]
        good += memory.distances.tolist() if len(good) < ENOUGH_PROBES else []
        faulty = [distance for probe, distance in won.items() if probe.class_id is None]
        limit = limit_for(good, faulty, self._keep)
        return limit and max(limit, 1.01 * float(memory.radius))


def _surplus(goods: Sequence[Good]) -> dict[Photo, Good]:
    """Return the whole photos beyond those that the class keeps whole."""
    whole = [good for good in goods if good.patches.is_whole]
    totals = np.cumsum([len(good.patches.codes) for good in whole])
    count = max(FEWEST_WHOLE, int(np.searchsorted(totals, WHOLE_PATCHES, "right")))
    return {good.photo: good for good in whole[count:]}


def _reduced(surplus: Mapping[Photo, Good], memory: PatchMemory) -> Iterator[Good]:
    """Keep the patches that lie farther out than the calmest tenth of the good photos do."""
    known = directions_of(memory.codes)
    beyond = max(LEAST_DISTANCE, float(np.quantile(memory.distances, 0.1)))
    for good in surplus.values():
        patches = good.patches.only(novel(good.patches.codes, known, beyond))
        known = np.concatenate([known, directions_of(patches.codes)])
        yield good._replace(patches=patches)


def _fitted(goods: Sequence[Good], source: np.ndarray) -> PatchMemory:
    groups = _groups_of(goods)
    usual = np.median([math.prod(good.patches.grid) for good in goods])
    codes, owners, radius = _coresets(groups, int(min(MEMORY_PHOTOS * usual, LARGEST_MEMORY)))
    directions, distances = directions_of(codes), {}
    for number, group in enumerate(groups):
        whole = [good for good in group if good.patches.is_whole]
        if whole and len(others := directions[owners != number]):
            for photo, _, patches in whole:
                distances[photo.hash] = distance_of(patch_distances(patches.upright, others))
    hashes = _bytes_of("".join(distances)).reshape(-1, 32)
    return PatchMemory(codes, np.array(radius), np.array([*distances.values()]), hashes, source)


def _groups_of(goods: Sequence[Good]) -> list[list[Good]]:
    """Return the photos that are held out together, those with the most patches first."""
    goods = sorted(goods, key=lambda good: good.photo.hash)
    groups = [[goods[row] for row in rows] for rows in positions(g.group for g in goods).values()]
    if len(groups) == 1:  # Parts before a fixed camera may all pass for one burst.
        groups = [[good] for good in goods]
    return sorted(groups, key=lambda group: -sum(len(good.patches.codes) for good in group))


def _coresets(groups: Sequence[list[Good]], most: int) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the chosen patches, the number of each one's group, and the radius that they cover.

    Each half of the groups gets a coreset of its own. In a single one, some photo would stand for
    what all of them share. Held out, it would then seem far stranger than a new photo does.
    """
    members = [(n, good.patches.codes) for n, group in enumerate(groups) for good in group]
    codes = np.concatenate([own for _, own in members])
    owners = np.concatenate([np.full(len(own), number) for number, own in members])
    chosen, radius = list[int](), 0.0
    for half in (np.flatnonzero(owners % 2 == parity) for parity in (0, 1)):
        rows, reach = coreset(codes[half], most // 2, LEAST_DISTANCE / 2)
        chosen, radius = chosen + half[rows].tolist(), max(radius, reach)
    return codes[chosen], owners[chosen], radius


def _bytes_of(hexadecimal: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(hexadecimal), np.uint8)
