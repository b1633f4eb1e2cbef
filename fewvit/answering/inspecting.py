"""Inspecting a part: how far each of its patches lies from the nearest good one."""

import os
from typing import NamedTuple

import numpy as np

from fewvit.answering.codes import load_faiss, scanners
from fewvit.arrays import in_blocks
from fewvit.calibration.limits import WORST, distance_of
from fewvit.encoders.ensemble import Embedded
from fewvit.encoders.inspector import directions_of
from fewvit.images.sources import Box
from fewvit.results import Heat
from fewvit.store.connection import LazyReader
from fewvit.store.manifest import Manifest
from fewvit.store.patches import read_patch_memory

SHARD = 512  # Patches of a memory, which one thread searches.
REMEMBERED_CLASSES = 32
SAME_PLACE = 0.6  # Of the way from a picture's usual distance to its worst.


class Finding(NamedTuple):
    """How known an image looks. Only an inspection says where it does not."""

    familiarity: float
    worst_box: Box | None = None
    heat: Heat | None = None


def patch_distances(codes: np.ndarray, memory: np.ndarray) -> np.ndarray:
    """Return each patch's cosine distance from the nearest of the memory's directions."""
    faiss, directions = load_faiss(), directions_of(codes)

    def closest(shard: np.ndarray) -> np.ndarray:
        return faiss.knn(directions, shard, 1, faiss.METRIC_INNER_PRODUCT)[0][:, 0]

    cosines = scanners(os.getpid()).map(closest, in_blocks(memory, SHARD))
    return (1 - np.max(list(cosines), 0)).clip(min=0)


class PatchMemories:
    """Those of one revision, each read when an answer first needs it."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self._known = manifest, dict[int, np.ndarray]()

    def inspect(self, read: LazyReader, class_id: int, image: Embedded) -> Finding:
        patches = image.patches
        assert patches
        distances = patch_distances(patches.upright, self._memory(read, class_id))
        heat = distances / (self._manifest.limit_of(class_id) or 1)
        if not patches.is_whole:
            return Finding(1 - distance_of(heat))
        whole = Box.parse(image.box) if image.box else Box(0, 0, *patches.size)
        box = worst_place(grid := heat.reshape(patches.grid[::-1])).placed(patches.grid, whole)
        return Finding(1 - distance_of(heat), box, Heat(grid, patches.size))

    def _memory(self, read: LazyReader, class_id: int) -> np.ndarray:
        if (memory := self._known.get(class_id)) is None:
            if len(self._known) >= REMEMBERED_CLASSES:
                self._known = {}
            memory = directions_of(read_patch_memory(read(), class_id).codes)
            self._known[class_id] = memory
        return memory


def worst_place(heat: np.ndarray) -> Box:
    """Return the box, in patches, of the worst one and the nearly as bad ones that join it."""
    usual = np.median(heat)
    is_bad = heat >= min(usual + SAME_PLACE * (heat.max() - usual), max(1, usual), heat.max())
    bad = set(map(tuple, np.argwhere(is_bad).tolist()))
    place = [divmod(int(heat.argmax()), heat.shape[1])]
    for row, column in place:
        around = {(row + down, column + across) for down in (-1, 0, 1) for across in (-1, 0, 1)}
        place += around & bad
        bad -= around
    (top, left), (bottom, right) = np.min(place, 0).tolist(), np.max(place, 0).tolist()
    return Box(left, top, right + 1, bottom + 1)


def worst_of(distances: np.ndarray) -> np.ndarray:
    """Return the patches by which a photo can be judged again, after some edits."""
    return np.argsort(-distances.ravel(), kind="stable")[: 4 * WORST]
