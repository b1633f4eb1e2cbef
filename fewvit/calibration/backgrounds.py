"""Noticing that backgrounds give the classes away. Held-out photos would share that fault.

It compares the colours and the grain along the thumbnails' edges. A class is given away if
something stands out from those, and they are far more like each other than like most classes'. That
must hold for half of the classes. A surface that fills the frame, such as a fabric, is no
background.
"""

from collections.abc import Hashable
from functools import lru_cache
from itertools import islice

import numpy as np

from fewvit.calibration.bursts import Thumbnails
from fewvit.heads.support import Support
from fewvit.images.surroundings import edge_look, holds_object
from fewvit_episodes.sampler import group_keys

MOST_CLASSES, MOST_PHOTOS = 40, 10  # That are looked at. The second is for each class.
CLEARLY_OTHER = 12  # Levels of 255.
RULED_OUT = 0.75  # Of the other classes.

_edge_look = lru_cache(MOST_CLASSES * MOST_PHOTOS)(edge_look)


def are_given_away(support: Support, thumbnail_of: Thumbnails) -> bool:
    """Whether at least half of the classes, and two or more, have a background of their own."""
    keys, classes = group_keys(len(support.classes), support.groups), []
    for number in range(min(MOST_CLASSES, support.photographed)):
        shots: dict[Hashable, int] = {keys[row]: row for row in support.rows_of(number).tolist()}
        pictures = (thumbnail_of(row) for row in islice(shots.values(), MOST_PHOTOS))
        if len(shots) > 1 and (own := list(filter(None, pictures)))[1:]:
            classes.append(own)
    if len(classes) < 2:
        return False
    usual = np.array([np.mean(list(map(_edge_look, own)), axis=0) for own in classes])
    count = sum(_is_telling(own, np.delete(usual, n, 0)) for n, own in enumerate(classes))
    return count >= max(2, len(classes) / 2)


def _is_telling(own: list[bytes], others: np.ndarray) -> bool:
    """A class needs objects, on backgrounds that are far more like each other than like most."""
    count, looks = len(own), np.array(list(map(_edge_look, own)))
    within = _distances(looks, looks.mean(0)) * count / (count - 1)  # From its classmates' mean.
    to_each = _distances(looks[:, None], others)
    between = np.quantile(to_each, 1 - RULED_OUT, axis=1, method="lower")
    beyond_chance = 1.5 + 4 / count  # Few photos may well be alike by luck.
    are_far = between > np.maximum(CLEARLY_OTHER, beyond_chance * within)
    are_its_own = are_far.mean() > 0.5 and np.mean(between > within) >= 0.9
    return bool(are_its_own and np.mean(list(map(holds_object, own))) >= 0.5)  # The slow part.


def _distances(looks: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(looks - others).mean(-1))
