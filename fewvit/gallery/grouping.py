"""Clustering a pile's points, and ordering the clusters by what labelling each would add."""

import heapq
from collections.abc import Iterator, Sequence

import numpy as np
from sklearn.cluster import AgglomerativeClustering, KMeans
from sklearn.neighbors import NearestNeighbors

from fewvit.arrays import squared_lengths
from fewvit_episodes.sampler import positions

MOST_AT_ONCE = 4000  # Linkage takes memory for every pair.
WARD_CUT = 1.8  # Times the spacing: the usual distance from a photo to its nearest neighbour.
# These are shares of the usual distance between photos of different classes.
SPACINGS = (0.35, 0.7)  # Bursts would make it less, and a pile with no look-alikes more.
LOOSEST = 0.9


def look_alikes(points: np.ndarray, apart: float | None) -> list[np.ndarray]:
    """Return each cluster's rows. `apart` is the usual distance between classes, if it is known.

    Ward's linkage makes compact clusters, but joins stray photos however unlike they are. Average
    linkage then takes those apart again.
    """
    everything = np.arange(len(points))
    if len(points) < 2:
        return [everything] if len(points) else []
    spacing = float(np.median(NearestNeighbors(n_neighbors=1).fit(points).kneighbors()[0]))
    if apart:
        spacing = float(np.clip(spacing, SPACINGS[0] * apart, SPACINGS[1] * apart))
    cuts = {"ward": WARD_CUT * spacing} | ({"average": LOOSEST * apart} if apart else {})
    clusters = list(_parts(points, everything))
    for linkage, cut in cuts.items():
        clusters = [part for rows in clusters for part in _linked(points, rows, linkage, cut)]
    return clusters


def typical_first(points: np.ndarray, rows: np.ndarray) -> np.ndarray:
    offsets = points[rows] - points[rows].mean(0)
    return rows[np.argsort(squared_lengths(offsets), kind="stable")]


def most_useful_first(
    points: np.ndarray, gaps: np.ndarray, doubts: np.ndarray, tiers: Sequence[Sequence[int]]
) -> Iterator[int]:
    """Order the rows of each tier in turn, by how much nearer to a labelled photo each brings all.

    `gaps` are the distances to the nearest enrolled photo, and a photo counts by its `doubt`. A row
    like an earlier one adds little, so a class that fell into several clusters comes up once.
    """
    remaining, squares = np.square(gaps), squared_lengths(points)

    def from_row(row: int) -> np.ndarray:
        return (squares + squares[row] - 2 * (points @ points[row])).clip(min=0)

    def entry(row: int) -> tuple[float, int]:
        return -float((remaining - from_row(row)).clip(min=0) @ doubts), row

    for tier in tiers:
        queue = sorted(map(entry, tier))
        while queue:  # A gain can only fall, so an old one is a bound on it.
            current = entry(row := heapq.heappop(queue)[1])
            if queue and queue[0] < current:
                heapq.heappush(queue, current)
            else:
                remaining = np.minimum(remaining, from_row(row))
                yield row


def _parts(points: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    if len(rows) <= MOST_AT_ONCE:
        yield rows
        return
    two = KMeans(2, n_init=1, random_state=0).fit(points[rows])
    halves = _by_label(rows, two.labels_)
    for half in halves if len(halves) > 1 else np.array_split(rows, 2):
        yield from _parts(points, half)


def _linked(points: np.ndarray, rows: np.ndarray, linkage: str, cut: float) -> list[np.ndarray]:
    if len(rows) < 2:
        return [rows]
    just_over = np.nextafter(cut, np.inf)  # So that identical photos stay together at a cut of 0.
    clustering = AgglomerativeClustering(None, linkage=linkage, distance_threshold=just_over)
    return _by_label(rows, clustering.fit_predict(points[rows]))


def _by_label(rows: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    return [rows[places] for places in positions(labels.tolist()).values()]
