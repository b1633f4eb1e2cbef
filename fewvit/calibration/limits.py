"""How far from the good parts a part lies, and the limit beyond which it is not one of them.

A part's distance is a weighted mean over its worst patches, of the cosine distance to the nearest
good patch. The limit comes from each good photo's distance to the others, without its near-copies.
It is Student's prediction bound without the odd photos, or the quantile once there are enough
photos to show that. Faulty parts can lower it only as far as the good ones leave it in doubt, and
raise it only until a fifth of the false alarms remain.
"""

from collections.abc import Sequence

import numpy as np

from fewvit.calibration.calibration import FEWEST_IMAGES

WORST = 16  # Patches. It is no share of them, or a fault would vanish in a large photo.
WEIGHTS = 1 / np.arange(1, WORST + 1)  # Of those, so that a speck shows, and a large fault more.
LEAST_DISTANCE = 0.02  # Rounding and compression alone move a patch this far.
LEAST_SPREAD = 0.04  # As a share of the distances. A few photos may agree by chance.
ODD = 6  # Standard deviations of their logarithms, as estimated from the median deviation.
MOST_ODD = 0.1  # Of the photos. More are a kind of good part.
KEEPS_TRIED = 21


def distance_of(patch_distances: np.ndarray) -> float:
    worst = -np.sort(-patch_distances, axis=None)[:WORST]
    return float(np.average(worst, weights=WEIGHTS[: len(worst)]))


def limit_for(good: Sequence[float], faulty: Sequence[float], keep: float) -> float | None:
    """Return the distance that a later good part stays within, with probability `keep`.

    `faulty` parts move it to where false alarms and misses are fewest in sum. It comes down only
    as far as the `good` ones leave it in doubt, and goes up only to a fifth of the false alarms.
    """
    from scipy.special import stdtr

    if len(good) < FEWEST_IMAGES:
        return None
    goods, faults = (np.clip(each, LEAST_DISTANCE, None) for each in (good, faulty))
    if not len(faults):
        return _bound(goods, keep)
    doubt = min(keep / 2, (keep * (1 - keep) / len(goods)) ** 0.5)
    keeps = np.linspace(keep - doubt, 1 - (1 - keep) / 5, KEEPS_TRIED)
    bounds = np.array([_bound(goods, each) for each in keeps])
    spread = max(_spread(faults), _spread(goods) * (len(faults) < FEWEST_IMAGES))
    caught = stdtr(max(1, len(faults) - 1), (faults.mean() - bounds) / spread)
    return float(bounds[np.argmax(keeps + caught)])


def odd_ones(distances: np.ndarray) -> np.ndarray:
    """Return the places of the few that lie far beyond the rest, the farthest first."""
    logs = np.log(distances.clip(min=LEAST_DISTANCE))
    beyond = logs - np.median(logs)
    spread = max(1.4826 * np.median(np.abs(beyond)), LEAST_SPREAD)
    farthest = np.argsort(-beyond)[: round(MOST_ODD * len(logs))]
    return farthest[beyond[farthest] > ODD * spread]


def _bound(distances: np.ndarray, keep: float) -> float:
    """With too few photos to see the tail, take it from Student's prediction interval.

    One odd photo would widen that, and let faults pass.
    """
    from scipy.special import stdtrit

    if (1 - keep) * (len(distances) + 1) + 1e-9 >= 2:
        return float(np.quantile(distances, keep, method="weibull"))
    usual = np.delete(distances, odd_ones(distances))
    return float(usual.mean() + stdtrit(len(usual) - 1, keep) * _spread(usual))


def _spread(distances: np.ndarray) -> float:
    """Return the standard deviation of one more value around the mean of these."""
    deviation = distances.std(ddof=1) if len(distances) > 1 else 0
    return float(max(deviation, LEAST_SPREAD * distances.mean()) * (1 + 1 / len(distances)) ** 0.5)
