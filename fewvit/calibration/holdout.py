"""Calibration without separate photos: enrolled images take turns at being held out."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from fewvit.calibration.calibration import (
    MOST_IMAGES,
    Calibration,
    Outcome,
    calibrate,
    fit_temperature,
    outcome,
)
from fewvit.heads.ranking import Gallery
from fewvit.system.arrays import unit

if TYPE_CHECKING:
    from fewvit.models.fitter import Fitter

FOLDS = 5
FEWEST_MATES = 2
ONE_FOLD_ABOVE = 50_000  # Images. Each fold is a whole fit.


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

    def vectors_of(self, number: int, among: np.ndarray) -> np.ndarray:
        rows = self.rows_of(number)
        return self.vectors[rows[among[rows]]]


def calibrate_on_enrolled(fitter: Fitter, support: Support) -> Calibration:
    """Calibrate for later photos, which may or may not resemble the enrolled ones.

    Enrolled photos often come in near-identical pairs. Splitting those makes confidence too low
    for more photos of the same kind, and keeping them makes it too high for another day's. So the
    temperature lies midway, and the threshold takes the harder case, to lose no known images.
    """
    sizes = np.bincount(support.classes)
    apart = list(cross_validate(fitter, support, MOST_IMAGES, apart=True).values())
    result = calibrate(apart, len(sizes))
    if sizes.max() <= 1 + FEWEST_MATES:  # No classmate could be hidden.
        return result
    together = list(cross_validate(fitter, support, MOST_IMAGES, apart=False).values())
    return replace(result, temperature=(result.temperature * fit_temperature(together)) ** 0.5)


def cross_validate(fitter: Fitter, support: Support, most: int, apart: bool) -> dict[int, Outcome]:
    """Score up to `most` images, each against a memory that was fitted without it.

    With `apart`, its closest classmate is left out too, as long as its class keeps two others.
    """
    sizes = np.bincount(support.classes)
    folds = 1 if len(support.classes) > max(ONE_FOLD_ABOVE, most) else FOLDS
    chosen: list[list[int]] = [[] for _ in range(folds)]
    turn = np.zeros(len(sizes), dtype=int)
    eligible = np.flatnonzero(sizes[support.classes] > 1).tolist()
    # Read backwards, hashes are a fixed shuffle that is unrelated to the support's order.
    for row in sorted(eligible, key=lambda row: support.hashes[row][::-1])[:most]:
        number = support.classes[row]
        if (fold := turn[number] % FOLDS) < folds:
            chosen[fold].append(row)
        turn[number] += 1
    outcomes = {}
    for held in filter(None, chosen):
        kept = np.ones(len(support.classes), dtype=bool)
        kept[held] = False
        for row in held if apart else []:
            mates = support.rows_of(support.classes[row])
            mates = mates[kept[mates]]
            closest = mates[np.argsort(-unit(support.vectors[mates]) @ support.vectors[row])]
            kept[closest[:-FEWEST_MATES][:1]] = False
        gallery = Gallery(
            fitter.fit(support.vectors[kept], support.classes[kept]), np.arange(len(sizes))
        )
        enrolled = partial(support.vectors_of, among=kept)
        for row, match in zip(held, gallery.matches(support.vectors[held]), strict=True):
            outcomes[row] = outcome(match, support.classes[row], support.vectors[row], enrolled)
    return outcomes
