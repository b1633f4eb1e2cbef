"""Judging found boxes against true ones: average precision as COCO defines it, and counts."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fewvit.datasets.examples import Scene
from fewvit.images.boxes import areas, as_array, overlaps, shared_areas

OVERLAPS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)
CUTS = np.linspace(0.15, 0.95, 81)  # The scores that `best_min_score` chooses among.
SMOOTHING = 0.04  # Over so wide a stretch of them, since a few scenes give a ragged curve.
FALSE, IGNORED = -1, -2  # What a found box is matched with, if not with a true one.


class Objects(NamedTuple):
    """Those of one scene."""

    boxes: np.ndarray
    labels: np.ndarray

    @classmethod
    def within(cls, scene: Scene) -> "Objects":
        return cls(as_array(scene.boxes), np.array(scene.labels, object))

    def of(self, label: str | None) -> "Objects":
        """Keep one class, or with None all of them."""
        return self if label is None else Objects(*(part[self.labels == label] for part in self))


class Attempt(NamedTuple):
    """What was found in a scene, best first, beside what it holds."""

    found: Objects
    scores: np.ndarray
    true: Objects
    crowds: Objects  # A box that lies in one of these is neither right nor wrong.

    @classmethod
    def at(
        cls, scene: Scene, found: Objects, scores: np.ndarray, crowds: Scene | None = None
    ) -> "Attempt":
        return cls(
            found, scores, Objects.within(scene), Objects.within(crowds or Scene(None, [], []))
        )

    def of(self, label: str | None) -> "Attempt":
        scores = self.scores if label is None else self.scores[self.found.labels == label]
        return Attempt(self.found.of(label), scores, self.true.of(label), self.crowds.of(label))

    def matches(self, least_overlap: float) -> np.ndarray:
        """In turn, each found box takes the free true one that it overlaps most."""
        boxes = self.found.boxes
        inside = shared_areas(boxes, self.crowds.boxes) / areas(boxes)[:, None].clip(min=1e-9)
        matches = np.where((inside >= least_overlap).any(1), IGNORED, FALSE)
        free = overlaps(boxes, self.true.boxes)
        for row in np.flatnonzero((free >= least_overlap).any(1)):
            if free[row, best := free[row].argmax()] >= least_overlap:
                matches[row], free[:, best] = best, 0
        return matches


def average_precision(attempts: Sequence[Attempt], label: str | None, overlap: float) -> float:
    """Return it for one class, or with None for any object, whatever it was named."""
    own = [attempt.of(label) for attempt in attempts]
    order = np.argsort(-np.concatenate([each.scores for each in own]), kind="stable")
    matches = np.concatenate([each.matches(overlap) for each in own])[order]
    hits = np.cumsum(matches[matches != IGNORED] >= 0)
    precisions = np.append(hits / np.arange(1, len(hits) + 1), 0)
    best_later = np.maximum.accumulate(precisions[::-1])[::-1]
    recalls = hits / max(1, sum(len(each.true.boxes) for each in own))
    return float(best_later[np.searchsorted(recalls, RECALLS)].mean())


def miscount(counts: Counter[str], true: Counter[str]) -> int:
    """Return by how many objects the counts are off, summed over the classes."""
    return (counts - true).total() + (true - counts).total()


def best_min_score(attempts: Sequence[Attempt]) -> float:
    """Return the score from which to count, so that the counts of all classes are off by least."""

    def error(attempt: Attempt, cut: float) -> int:
        counted = attempt.found.labels[attempt.scores >= cut]
        return miscount(Counter(counted.tolist()), Counter(attempt.true.labels.tolist()))

    errors = np.array([sum(error(attempt, cut) for attempt in attempts) for cut in CUTS])
    weights = np.exp(-0.5 * ((CUTS[:, None] - CUTS) / SMOOTHING) ** 2)
    smooth = weights @ errors / weights.sum(1)
    as_good = CUTS[smooth <= smooth.min() + 0.1]
    return round(float(as_good[len(as_good) // 2]), 2)
