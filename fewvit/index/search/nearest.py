"""The closest of some points to each of many queries.

Matrix products only narrow the field. Plain differences decide, since their rounding does not
depend on which other queries were asked.
"""

from collections.abc import Sequence

import numpy as np

from fewvit.system.arrays import squared_lengths
from fewvit_episodes.sampler import positions

SCORES_AT_ONCE = 2**20
ROUNDING = 1e-5  # More than a float32 product is off by, as a share of the squared lengths.


class Cloud:
    """Points, and a ball that holds them all."""

    def __init__(self, points: np.ndarray) -> None:
        self.points, self.centre = points, points.mean(0)
        self.radius = float(squared_lengths(points - self.centre).max()) ** 0.5
        self._halves = squared_lengths(points) / 2
        self._longest = 2 * float(self._halves.max())

    def closest(self, queries: np.ndarray) -> np.ndarray:
        """Return the row of each query's closest point. The first of equals wins."""
        step = max(1, SCORES_AT_ONCE // len(self.points))
        blocks = [self._closest(queries[i : i + step]) for i in range(0, len(queries), step)]
        return np.concatenate(blocks)

    def _closest(self, queries: np.ndarray) -> np.ndarray:
        scores = queries @ self.points.T
        scores -= self._halves
        rows, each = scores.argmax(1), np.arange(len(queries))
        floors = scores[each, rows] - ROUNDING * (self._longest + squared_lengths(queries))
        scores[each, rows] = -np.inf
        for query in np.flatnonzero(scores.max(1) >= floors):  # A runner-up is too close to call.
            rivals = np.union1d(np.flatnonzero(scores[query] >= floors[query]), [rows[query]])
            rows[query] = rivals[distances(self.points[rivals], queries[query]).argmin()]
        return rows


def distances(points: np.ndarray, queries: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(points - queries).sum(-1))


def closest_among(
    clouds: Sequence[Cloud], choices: np.ndarray, queries: np.ndarray
) -> list[tuple[int, int]]:
    """Return the cloud and the row of each query's closest point.

    `choices` are the numbers of the clouds that each query may use, the likeliest first.
    """
    # No point of a cloud can win if its ball is farther off than a point of the likeliest one.
    reach = distances(np.stack([cloud.points[0] for cloud in clouds])[choices[:, 0]], queries)
    centres = np.stack([cloud.centre for cloud in clouds])
    radii = np.array([cloud.radius for cloud in clouds])
    gaps, rows = np.full(choices.shape, np.inf), np.zeros(choices.shape, int)
    possible = [distances(centres[c], queries) <= 1.001 * (reach + radii[c]) for c in choices.T]
    places, asking = np.nonzero(possible)
    for number, pairs in positions(choices[asking, places].tolist()).items():
        cloud, where = clouds[number], (asking[pairs], places[pairs])
        own = queries[where[0]]
        rows[where] = found = cloud.closest(own)
        gaps[where] = distances(cloud.points[found], own)
    winners = np.arange(len(queries)), gaps.argmin(1)
    return list(zip(choices[winners].tolist(), rows[winners].tolist(), strict=True))
