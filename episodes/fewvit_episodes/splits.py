"""Seeded validation splits. Each returns a mask of the held-out images."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fewvit_episodes.sampler import group_keys, positions


def hold_out_labels(labels: Sequence[str], count: int, seed: int) -> np.ndarray:
    """Hold out every image of `count` labels."""
    names = sorted(set(labels))
    held = {names[i] for i in np.random.default_rng(seed).permutation(len(names))[:count]}
    return np.array([label in held for label in labels], dtype=bool)


def hold_out_images(
    labels: Sequence[str], share: float, seed: int, groups: Sequence[str | None] | None = None
) -> np.ndarray:
    """Hold out about `share` of each class, in whole groups. Every class keeps an image."""
    sizes = Counter(labels)
    left = sizes.copy()
    held = np.zeros(len(labels), dtype=bool)
    units = list(positions(group_keys(len(labels), groups)).values())
    for unit in np.random.default_rng(seed).permutation(len(units)):
        taken = Counter(labels[i] for i in units[unit])
        wanted = any(sizes[c] - left[c] < max(1, round(share * sizes[c])) for c in taken)
        if wanted and all(left[c] > count for c, count in taken.items()):
            held[units[unit]] = True
            left -= taken
    return held
