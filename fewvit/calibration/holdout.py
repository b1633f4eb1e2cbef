"""Calibration without separate photos: enrolled images take turns at being held out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fewvit.calibration.calibration import (
    DEFAULT_KEEP,
    MOST_IMAGES,
    Calibration,
    calibrate,
    fit_temperature,
    usual_score,
)
from fewvit.calibration.outcomes import Outcome, outcomes
from fewvit.heads.ranking import Gallery
from fewvit.system.arrays import unit
from fewvit_episodes.sampler import positions

if TYPE_CHECKING:
    from fewvit.models.fitter import Fitter

FOLDS = 5
FEWEST_MATES = 2
BEYOND_THRESHOLD = 20  # Held-out images. Once so many can fall below it, no more folds are fitted.
ONE_FOLD_ABOVE = 50_000  # Images. Each fold is a whole fit.
TOGETHER_ABOVE = 10_000  # References. Below this, one thread scores a fold in a moment.


@dataclass(frozen=True)
class Support:
    vectors: np.ndarray
    classes: np.ndarray  # From 0.
    hashes: list[str]

    @cached_property
    def _by_class(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.classes, kind="stable")
        return order, np.append(0, np.bincount(self.classes).cumsum())

    def rows_of(self, number: int) -> np.ndarray:
        order, starts = self._by_class
        return order[starts[number] : starts[number + 1]]

    def vectors_of(self, number: int) -> np.ndarray:
        return self.vectors[self.rows_of(number)]

    @contextmanager
    def without(self, hidden: list[int]) -> Iterator[Support]:
        """Yield the other rows. They are swapped to the front meanwhile, to spare a large copy."""
        count = len(self.classes) - len(hidden)
        holes = sorted(row for row in hidden if row < count)
        fillers = sorted(set(range(count, len(self.classes))).difference(hidden))

        def swap() -> None:
            for array in (self.vectors, self.classes):
                array[holes + fillers] = array[fillers + holes]

        swap()
        try:
            yield Support(self.vectors[:count], self.classes[:count], [])
        finally:
            swap()


def calibrate_on_enrolled(
    fitter: Fitter, support: Support, keep: float = DEFAULT_KEEP
) -> Calibration:
    """Calibrate for later photos, which may or may not resemble the enrolled ones.

    Enrolled photos often come in near-identical pairs. Splitting those makes confidence too low
    for more photos of the same kind, and keeping them makes it too high for another day's. So the
    temperature lies midway, and the threshold takes the harder case, to lose no known images.
    """
    sizes = np.bincount(support.classes)
    enough = round(BEYOND_THRESHOLD / (1 - max(keep, DEFAULT_KEEP)))
    if len(support.classes) > ONE_FOLD_ABOVE:
        enough = 1
    folds = deal_folds(support, MOST_IMAGES, enough)
    apart = list(cross_validate(fitter, support, folds, apart=True).values())
    result = calibrate(apart, len(sizes), keep=keep)
    if sizes.max() <= 1 + FEWEST_MATES:  # No classmate could be hidden.
        return result
    together = list(cross_validate(fitter, support, folds, apart=False).values())
    return replace(result, temperature=(result.temperature * fit_temperature(together)) ** 0.5)


def deal_folds(support: Support, most: int, enough: int) -> list[list[int]]:
    """Deal up to `most` rows into folds, class by class. Keep folds until they hold `enough`."""
    sizes = np.bincount(support.classes)
    eligible = np.flatnonzero(sizes[support.classes] > 1).tolist()
    folds: list[list[int]] = [[] for _ in range(FOLDS)]
    dealt = Counter[int]()
    # Read backwards, hashes are a fixed shuffle that is unrelated to the support's order.
    for row in sorted(eligible, key=lambda row: support.hashes[row][::-1])[:most]:
        number = int(support.classes[row])
        folds[dealt[number] % FOLDS].append(row)
        dealt[number] += 1
    kept: list[list[int]] = []
    for fold in folds:
        if fold and sum(map(len, kept)) < enough:
            kept.append(fold)
    return kept


def cross_validate(
    fitter: Fitter, support: Support, folds: list[list[int]], apart: bool
) -> dict[int, Outcome]:
    """Score each fold's rows against a memory that was fitted without them.

    With `apart`, each one's closest classmate is left out too, if its class keeps two others.
    """
    found: dict[int, Outcome] = {}
    for held in folds:
        vectors, truths = support.vectors[held], support.classes[held].tolist()
        with support.without(held + (_closest_mates(support, held) if apart else [])) as rest:
            found.update(zip(held, _judge(fitter, rest, vectors, truths), strict=True))
    return found


def _judge(fitter: Fitter, rest: Support, vectors: np.ndarray, truths: list[int]) -> list[Outcome]:
    memory, classes = fitter.fit(rest.vectors, rest.classes), rest.classes.max() + 1
    together = len(memory.references) > TOGETHER_ABOVE
    rankings = Gallery(memory, np.arange(classes)).rankings(vectors, together)
    enrolled = rest.vectors_of if usual_score(classes) == "image" else None
    return list(outcomes(rankings, truths, vectors, enrolled))


def _closest_mates(support: Support, held: list[int]) -> list[int]:
    hidden = []
    for number, places in positions(support.classes[held].tolist()).items():
        own = [held[place] for place in places]
        mates = sorted(set(support.rows_of(number).tolist()).difference(own))
        directions, taken = unit(support.vectors[mates]), np.zeros(len(mates), bool)
        for row in own[: max(0, len(mates) - FEWEST_MATES)]:
            closest = np.where(taken, -np.inf, directions @ support.vectors[row]).argmax()
            taken[closest] = True
            hidden.append(mates[closest])
    return hidden
