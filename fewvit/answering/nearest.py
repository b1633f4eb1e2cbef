"""The closest of some points to each of many queries.

Matrix products only narrow the field. Plain differences decide, since their rounding does not
depend on which other queries were asked.
"""

from collections.abc import Sequence

import numpy as np

from fewvit.arrays import squared_lengths, unit
from fewvit_episodes.sampler import positions

SCORES_AT_ONCE = 2**20
FEW_PAIRS = 32  # For so few, the differences alone are quicker.
MANY_POINTS = 256  # Fewer are searched sooner than they are ruled out.
SLACK = 1.001  # So that rounding never rules out a cloud that could win.
ROUNDING = 1e-5  # More than a float32 product is off by, as a share of the squared lengths.


class Cloud:
    """Points, and a ball that holds them all."""

    def __init__(self, points: np.ndarray) -> None:
        self.points, self.centre = points, points.mean(0)
        self.radius = float(squared_lengths(points - self.centre).max()) ** 0.5
        self._columns = np.ascontiguousarray(points.T)  # BLAS is quicker with these.
        self._halves = squared_lengths(points) / 2
        self._longest = 2 * float(self._halves.max())
        self._walls: dict[Cloud, tuple[np.ndarray, float]] = {}

    def beyond_wall(self, facing: "Cloud", queries: np.ndarray) -> np.ndarray:
        """Return how far queries lie from a plane that has all the points behind it."""
        if facing not in self._walls:
            normal = unit(facing.centre - self.centre)
            self._walls[facing] = normal, float(((self.points - self.centre) @ normal).max())
        normal, wall = self._walls[facing]
        return (queries - self.centre) @ normal - wall

    def closest(self, queries: np.ndarray) -> np.ndarray:
        """Return the row of each query's closest point. The first of equals wins."""
        if len(queries) * len(self.points) <= FEW_PAIRS:
            return distances(self.points, queries[:, None]).argmin(1)
        step = max(1, SCORES_AT_ONCE // len(self.points))
        blocks = [self._closest(queries[i : i + step]) for i in range(0, len(queries), step)]
        return np.concatenate(blocks)

    def _closest(self, queries: np.ndarray) -> np.ndarray:
        scores = queries @ self._columns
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
    gaps, rows = np.full(choices.shape, np.inf), np.zeros(choices.shape, int)

    def search(wanted: np.ndarray) -> None:
        asking, places = np.nonzero(wanted)
        for number, pairs in positions(choices[asking, places].tolist()).items():
            cloud, where = clouds[number], (asking[pairs], places[pairs])
            own = queries[where[0]]
            rows[where] = found = cloud.closest(own)
            gaps[where] = distances(cloud.points[found], own)

    # Any point of the likeliest cloud limits how far to look. A large one's closest does it best.
    large = np.array([len(cloud.points) >= MANY_POINTS for cloud in clouds])[choices]
    first = large & (choices == choices[:, :1])
    search(first)
    samples = np.stack([cloud.points[0] for cloud in clouds])[choices[:, 0]]
    reach = SLACK * np.minimum(gaps[:, 0], distances(samples, queries))
    rest = ~first & _balls_within(reach, clouds, choices, queries)
    rest[rest & large] = _walls_within(reach, clouds, choices, queries, rest & large)
    search(rest)
    winners = np.arange(len(queries)), gaps.argmin(1)
    return list(zip(choices[winners].tolist(), rows[winners].tolist(), strict=True))


def _balls_within(
    reach: np.ndarray, clouds: Sequence[Cloud], choices: np.ndarray, queries: np.ndarray
) -> np.ndarray:
    centres = np.stack([cloud.centre for cloud in clouds])
    radii = SLACK * np.array([cloud.radius for cloud in clouds])
    return np.stack([distances(centres[c], queries) <= reach + radii[c] for c in choices.T], 1)


def _walls_within(
    reach: np.ndarray,
    clouds: Sequence[Cloud],
    choices: np.ndarray,
    queries: np.ndarray,
    wanted: np.ndarray,
) -> np.ndarray:
    """Test the `wanted` choices, each by its wall that faces the query's likeliest cloud."""
    asking, _ = np.nonzero(wanted)
    pairs = zip(choices[wanted].tolist(), choices[asking, 0].tolist(), strict=True)
    beyond = np.empty(len(asking))
    for (number, likeliest), own in positions(pairs).items():
        beyond[own] = clouds[number].beyond_wall(clouds[likeliest], queries[asking[own]])
    return beyond <= reach[asking]
