"""`review`: a pile in groups of look-alikes, with the most useful to label first.

A group is taken for a new class if its photos are unknown on average. It also is if they are much
more like each other than like any enrolled photo, and their answers are not confident.
"""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import pdist, squareform
from sklearn.cluster import AgglomerativeClustering, KMeans
from sklearn.neighbors import NearestNeighbors

from fewvit.answering.live import Job, LiveIndex
from fewvit.answering.snapshot import Snapshot, rebuilt
from fewvit.arrays import in_blocks, squared_lengths
from fewvit.datasets.inputs import Report
from fewvit.datasets.vetting import unreadable
from fewvit.encoders.ensemble import Embedded, vectors_of
from fewvit.errors import FewvitError, listing, log
from fewvit.heads.ranking import locate
from fewvit.images.sources import ImageLike
from fewvit.results import Answer
from fewvit.store.connection import reading
from fewvit_episodes.sampler import positions

AT_ONCE = 256  # Photos. A large index is read for them, which holds off writers.
SAMPLED_CLASSES = 200
FEWEST_ALIKE = 3
MUCH_FARTHER = 1.2
CONFIDENT = 0.9
MOST_AT_ONCE = 4000  # Linkage takes memory for every pair.
WARD_CUT = 1.8  # Times the spacing: the usual distance from a photo to its nearest neighbour.
# These are shares of the usual distance between photos of different classes.
SPACINGS = (0.35, 0.7)  # Bursts would make it less, and a pile with no look-alikes more.
LOOSEST = 0.9


class Group(NamedTuple):
    rows: list[int]  # In the pile, with the most typical first.
    suggestion: str | None  # None for a likely new class.
    confidence: float | None  # The suggestion's mean probability.


def review(index: LiveIndex, images: Sequence[ImageLike], report: Report) -> list[dict[str, Any]]:
    job = Job(index, len(images))
    results = list(job.ensemble.embed(images))
    errors = {number: result.error for number, result in enumerate(results) if result.error}
    problems = [unreadable(images[number], number, error) for number, error in errors.items()]
    if images and len(errors) == len(images):
        raise FewvitError("None of the images can be read:\n  " + listing(problems, 20, "\n  "))
    report(problems)
    places = sorted(set(range(len(results))) - errors.keys(), key=lambda n: (results[n].hash, n))
    pile = [results[place] for place in places]  # So the order that they came in does not count.
    groups = job.ask(lambda snapshot: groups_of(snapshot, pile))
    if job.snapshot.manifest.calibration.threshold is None:
        log.warning("This index is uncalibrated, so it cannot tell which groups are new classes.")
    return [
        {
            "paths": [pile[row].path for row in group.rows],
            "suggestion": group.suggestion,
            "confidence": group.confidence,
            "positions": [places[row] for row in group.rows],
        }
        for group in groups
    ]


def groups_of(snapshot: Snapshot, pile: Sequence[Embedded]) -> list[Group]:
    """Likely new classes come first, and photos that are enrolled already come last."""
    labels = _enrolled_labels(snapshot, pile)
    enrolled = [Group(rows, label, 1.0) for label, rows in positions(labels).items() if label]
    if not (rows := [row for row, label in enumerate(labels) if label is None]):
        return enrolled
    groups = _ranked(snapshot, [pile[row] for row in rows])
    return [group._replace(rows=[rows[row] for row in group.rows]) for group in groups] + enrolled


def _ranked(snapshot: Snapshot, pile: Sequence[Embedded]) -> list[Group]:
    blocks = in_blocks(pile, AT_ONCE)
    answers = [answer for block in blocks for answer in snapshot.answers(block, top=5)]
    gaps = np.concatenate([snapshot.gaps(vectors_of(block)) for block in blocks])
    points = locate(snapshot.search.memory, vectors_of(pile))
    threshold, groups = snapshot.manifest.calibration.threshold, {}
    clusters = look_alikes(points, _distance_between_classes(snapshot))
    if snapshot.manifest.build.inspector:  # A faulty part looks much like a good one.
        is_faulty = np.array([bool(answer.prediction.unknown) for answer in answers])
        clusters = [
            rows[is_faulty[rows] == side] for rows in clusters for side in {*is_faulty[rows]}
        ]
    for rows in clusters:
        rows = typical_first(points, rows)
        own = [answers[row] for row in rows]
        if threshold is not None and _is_new(own, points[rows], gaps[rows], threshold):
            groups[int(rows[0])] = Group(rows.tolist(), None, None)
        else:
            groups |= {group.rows[0]: group for group in _by_label(rows, own)}
    doubts = np.array([1 if a.prediction.unknown else 1 - a.prediction.confidence for a in answers])
    new = [row for row, group in groups.items() if group.suggestion is None]
    tiers = new, sorted(groups.keys() - set(new))
    return [groups[row] for row in most_useful_first(points, gaps, doubts, tiers)]


def _is_new(answers: list[Answer], points: np.ndarray, gaps: np.ndarray, threshold: float) -> bool:
    """A cluster is new if its photos are unknown on average.

    Many strangers pass one by one, so it is also new if they are much more like each other than
    like any enrolled photo. A burst of a known class is too, but its answers are confident.
    """
    if np.mean([answer.prediction.familiarity or 0 for answer in answers]) < threshold:
        return True
    confidence = np.mean([answer.prediction.confidence for answer in answers])
    if len(answers) < FEWEST_ALIKE or confidence >= CONFIDENT:
        return False
    among_themselves = squareform(pdist(points)).sum(1) / (len(points) - 1)
    return bool(np.mean(gaps > MUCH_FARTHER * among_themselves) > 0.5)


def _by_label(rows: np.ndarray, answers: list[Answer]) -> Iterator[Group]:
    """A cluster has its usual label. A photo that more likely has another gets a group of that."""
    own = [answer.prediction for answer in answers]
    ((usual, _),) = Counter(answer.label for answer in own).most_common(1)
    labels = [a.label if a.confidence >= 0.5 and not a.unknown else usual for a in own]
    for label, places in positions(labels).items():
        confidence = float(np.mean([dict(own[place].top).get(label, 0) for place in places]))
        yield Group(rows[places].tolist(), label, confidence)


def _enrolled_labels(snapshot: Snapshot, pile: Sequence[Embedded]) -> list[str | None]:
    with reading(snapshot.path) as reader:
        holders = [[p.class_id or 0 for p in reader.photos_with(image.hash)] for image in pile]
        owners = reader.classes_numbered([ids[0] for ids in holders if ids])
    labels = {owner.id: owner.label for owner in owners}
    return [labels[ids[0]] if ids else None for ids in holders]


def _distance_between_classes(snapshot: Snapshot) -> float | None:
    build = snapshot.manifest.build
    with reading(snapshot.path) as reader:
        if reader.manifest.build.id != build.id:
            raise rebuilt(snapshot.path)
        photos = [min(reader.photos_of(row)) for row in islice(reader.classes(), SAMPLED_CLASSES)]
        vectors = reader.vectors([photo.id for photo in photos])[:, 0]
    if len(photos) < 2:
        return None
    return float(np.median(pdist(locate(snapshot.search.memory, vectors))))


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
    halves = _by_cluster(rows, two.labels_)
    for half in halves if len(halves) > 1 else np.array_split(rows, 2):
        yield from _parts(points, half)


def _linked(points: np.ndarray, rows: np.ndarray, linkage: str, cut: float) -> list[np.ndarray]:
    if len(rows) < 2:
        return [rows]
    just_over = np.nextafter(cut, np.inf)  # So that identical photos stay together at a cut of 0.
    clustering = AgglomerativeClustering(None, linkage=linkage, distance_threshold=just_over)
    return _by_cluster(rows, clustering.fit_predict(points[rows]))


def _by_cluster(rows: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    return [rows[places] for places in positions(labels.tolist()).values()]
