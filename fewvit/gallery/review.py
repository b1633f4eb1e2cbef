"""`review`: a pile in groups of look-alikes, with the most useful to label first."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import pdist, squareform

from fewvit.answering.live import Job, LiveIndex
from fewvit.answering.snapshot import Snapshot, rebuilt
from fewvit.datasets.examples import Example, report_unreadable
from fewvit.encoders.embedding import Embedded, embed, vectors_of
from fewvit.errors import log
from fewvit.gallery.grouping import look_alikes, most_useful_first, typical_first
from fewvit.heads.ranking import locate
from fewvit.images.sources import ImageLike
from fewvit.results import Answer
from fewvit.store.connection import reading
from fewvit.store.schema import from_blobs
from fewvit_episodes.sampler import positions

AT_ONCE = 256  # Photos. A large index is read for them, which holds off writers.
SAMPLED_CLASSES = 200
FEWEST_ALIKE = 3
MUCH_FARTHER = 1.2
CONFIDENT = 0.9


class Group(NamedTuple):
    rows: list[int]  # In the pile, with the most typical first.
    suggestion: str | None  # None for a likely new class.
    confidence: float | None  # The suggestion's mean probability.


def review(index: LiveIndex, images: Sequence[ImageLike], strict: bool) -> list[dict[str, Any]]:
    job = Job(index, len(images))
    results = list(embed(job.embedder, images))
    errors = {number: result.error for number, result in enumerate(results) if result.error}
    report_unreadable([Example(image, "") for image in images], errors, strict)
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
    blocks = [pile[start : start + AT_ONCE] for start in range(0, len(pile), AT_ONCE)]
    answers = [answer for block in blocks for answer in snapshot.answers(block, top=5)]
    gaps = np.concatenate([snapshot.gaps(vectors_of(block)) for block in blocks])
    points = locate(snapshot.search.memory, vectors_of(pile))
    threshold, groups = snapshot.manifest.calibration.threshold, {}
    for rows in look_alikes(points, _distance_between_classes(snapshot)):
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
    if np.mean([answer.familiarity for answer in answers]) < threshold:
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
    if len(photos) < 2:
        return None
    vectors = from_blobs((photo.embedding for photo in photos), build.dimensions)
    return float(np.median(pdist(locate(snapshot.search.memory, vectors))))
