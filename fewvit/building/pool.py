"""The photos that a tuning learns from, and those that each of its trials holds out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest

import numpy as np

from fewvit.arrays import unit
from fewvit.calibration.folds import FEWEST_MATES, Exposure, deal_folds
from fewvit.datasets.examples import Example
from fewvit.encoders.ensemble import Ensemble
from fewvit.heads.support import Support
from fewvit_episodes.sampler import group_keys, positions

PHOTOS_A_MINUTE = 120
FEWEST_PHOTOS = 60
FEWEST_A_CLASS = 5  # If there is room for no more, some classes are left out instead.
ENOUGH_HELD_OUT = 100


@dataclass(frozen=True)
class Pool:
    examples: list[Example]
    support: Support  # As the untuned model sees them.
    labels: list[str]  # Of its classes.


def draw_pool(examples: Sequence[Example], minutes: float, seed: int) -> list[Example]:
    """Take as many photos as the time allows, evenly from the classes and their groups."""
    most = max(FEWEST_PHOTOS, round(PHOTOS_A_MINUTE * minutes))
    if len(examples) <= most:
        return list(examples)
    shuffled = [examples[i] for i in np.random.default_rng(seed).permutation(len(examples))]
    classes = [
        _by_turns([shuffled[i] for i in places])
        for places in positions(example.label for example in shuffled).values()
    ]
    firsts = (photos[:FEWEST_A_CLASS] for photos in classes)
    others = _in_turn([photos[FEWEST_A_CLASS:] for photos in classes])
    return [*chain.from_iterable(firsts), *others][:most]


def embed_pool(ensemble: Ensemble, examples: Sequence[Example]) -> Pool | None:
    """Leave out copies, and what cannot be read. Return None without two classes."""
    results = ensemble.embed([example.image for example in examples])
    distinct = {r.hash: (e, r) for e, r in zip(examples, results, strict=True) if not r.error}
    if len({example.label for example, _ in distinct.values()}) < 2:
        return None
    hashes = sorted(distinct)
    kept, embedded = zip(*map(distinct.__getitem__, hashes), strict=True)
    labels, classes = np.unique([example.label for example in kept], return_inverse=True)
    vectors = np.stack([image.vectors for image in embedded])
    support = Support.of(vectors, classes, hashes, groups=[example.group for example in kept])
    return Pool(list(kept), support, labels.tolist())


def held_out_by_trial(support: Support, exposure: Exposure) -> list[np.ndarray]:
    """Return a mask for each trial. Weights that know a photo's twin know the photo too."""
    count = len(support.classes)
    groups = list(support.groups or [None] * count)
    for first, second in _closest_pairs(support, groups):
        groups[first] = groups[second] = f"pair with {support.hashes[first]}"
    paired = replace(support, groups=groups)
    folds = deal_folds(paired, count, ENOUGH_HELD_OUT, exposure.unseen(paired))
    return [np.isin(np.arange(count), fold.hidden) for fold in folds]


def _closest_pairs(support: Support, groups: Sequence[str | None]) -> Iterator[np.ndarray]:
    """Pair up the photos that have no group, in each class that can spare two at a time."""
    for number in range(support.classes.max() + 1):
        rows = np.array([row for row in support.rows_of(number) if groups[row] is None], int)
        if len(rows) < 2 + FEWEST_MATES:
            continue
        directions = unit(support.vectors[rows])
        cosines = directions @ directions.T
        np.fill_diagonal(cosines, -np.inf)
        for _ in range(len(rows) // 2):
            pair = list(np.unravel_index(cosines.argmax(), cosines.shape))
            cosines[pair] = cosines[:, pair] = -np.inf
            yield rows[pair]


def _by_turns(photos: list[Example]) -> list[Example]:
    keys = group_keys(len(photos), [photo.group for photo in photos])
    return _in_turn([[photos[i] for i in places] for places in positions(keys).values()])


def _in_turn(lists: list[list[Example]]) -> list[Example]:
    return [example for turn in zip_longest(*lists) for example in turn if example is not None]
