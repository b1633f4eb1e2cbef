"""Finding the near-copies of one shot, so that every fold treats them as one group."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import cache, lru_cache
from itertools import islice, pairwise

import numpy as np

from fewvit.arrays import unit
from fewvit.calibration.calibration import MOST_IMAGES
from fewvit.calibration.folds import dealing_order
from fewvit.heads.support import Support
from fewvit.images.likeness import Outlines, sketch
from fewvit_episodes.sampler import group_keys, positions

COMPARED = 5  # A photo's closest classmates.
# Near-copies differ by under this, and by under this share of what unrelated photos do. Photos from
# a fixed camera all share their background.
MOST_DIFFERENCE, MOST_SHARE = 0.08, 0.2
LEAST_DIFFERENCE = 0.005  # With one class, its photos may have nothing unrelated among them.
SAMPLED_PAIRS = 32
MOST_IN_VAIN = 200  # After so many photos in a row with none, near-copies are too rare to matter.

Thumbnails = Callable[[int], bytes | None]  # By row.


def with_bursts_grouped(support: Support, thumbnail_of: Thumbnails) -> Support:
    """Join the groups of classmates that are near-copies, also through a chain of such."""
    count, pairs = len(support.classes), _near_copies(support, thumbnail_of)
    given = group_keys(count, support.groups)
    if all(given[first] == given[second] for first, second in pairs):
        return support
    keys = _joined(given, pairs)
    names: dict[Hashable, str | None] = {
        key: min(support.hashes[row] for row in rows) if rows[1:] or isinstance(key, str) else None
        for key, rows in positions(keys).items()
    }
    shots = len(set(_joined(range(count), pairs)))
    return replace(support, groups=[names[key] for key in keys], near_copies=count - shots)


def _joined(given: Iterable[Hashable], pairs: list[tuple[int, int]]) -> list[Hashable]:
    """Return each row's key, once the rows of each pair share one."""
    members = positions(keys := list(given))
    for first, second in pairs:
        if (kept := keys[first]) != (gone := keys[second]):
            members[kept] += members[gone]
            for row in members.pop(gone):
                keys[row] = kept
    return keys


def _near_copies(support: Support, thumbnail_of: Thumbnails) -> list[tuple[int, int]]:
    """Look at the photos that folds would take first, each followed by its burst."""
    thumbnail = cache(thumbnail_of)

    def differences(row: int, others: list[int]) -> list[float]:
        pictures = [thumbnail(each) for each in (row, *others)]
        return _differences(*pictures) if others and all(pictures) else []

    order, classes = dealing_order(support), support.classes
    is_one_class = not classes.any()
    unrelated = (p for p in pairwise(order) if is_one_class or classes[p[0]] != classes[p[1]])
    usual = [
        d for row, other in islice(unrelated, SAMPLED_PAIRS) for d in differences(row, [other])
    ]
    if not usual:
        return []
    bound = min(MOST_DIFFERENCE, MOST_SHARE * np.median(usual) + LEAST_DIFFERENCE * is_one_class)
    directions = cache(lambda number: unit(support.vectors_of(number)))
    pairs, waiting, seen, in_vain = [], order[::-1], set[int](), 0
    while waiting and len(seen) < MOST_IMAGES and in_vain < MOST_IN_VAIN:
        if (row := waiting.pop()) not in seen:
            seen.add(row)
            closeness = directions(classes[row]) @ support.vectors[row]
            closest = support.rows_of(classes[row])[np.argsort(-closeness)[: 1 + COMPARED]]
            mates = [mate for mate in closest.tolist() if mate != row]
            copies = [m for m, d in zip(mates, differences(row, mates), strict=False) if d < bound]
            pairs += [(row, mate) for mate in copies]
            waiting += copies
            in_vain = 0 if copies else in_vain + 1
    return pairs


@lru_cache(2 * MOST_IMAGES)  # The next edit compares nearly the same photos.
def _differences(picture: bytes, *others: bytes) -> list[float]:
    return _outlines(picture).differences(list(map(_outlines, others))).tolist()


@lru_cache(2 * MOST_IMAGES)
def _outlines(picture: bytes) -> Outlines:
    return Outlines(sketch(picture))
