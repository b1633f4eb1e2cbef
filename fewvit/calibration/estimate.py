"""The accuracy to expect on later photos.

It is the mean of the two runs of `holdout`, and its interval spans both of their Wilson intervals.
Every class counts equally, and each run is corrected for the photos that it hid.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from fewvit.calibration.calibration import FEWEST_IMAGES
from fewvit.calibration.metrics import wilson_interval

CONFUSED_PAIRS = 5
LEAST_COVERED = 0.5  # Of the classes. Photos of fewer say too little about the rest.
MOST_COPIED = 0.3
LEARNING = 0.8  # The odds of an error fall about as photos per class to the minus this.


class Guess(NamedTuple):
    """What a photo was taken for, by a memory that was fitted without it."""

    actual: int
    predicted: int
    classmates: int = 0  # How many photos of its class that memory had.
    copied: bool = False  # Whether one of those is nearly the same photo.


@dataclass(frozen=True)
class Estimate:
    accuracy: float
    interval: list[float]
    images: int
    confused: list[list[int]]  # Two classes, and how often one was taken for the other.
    flattered: bool = False  # Whether many photos were judged against near-copies of themselves.

    def with_ids(self, ids: np.ndarray) -> Self:
        """Name the classes by id, where they were numbered from 0."""
        pairs = [[int(ids[first]), int(ids[second]), n] for first, second, n in self.confused]
        return replace(self, confused=pairs)

    def without(self, removed: Sequence[int]) -> Self:
        pairs = [pair for pair in self.confused if not set(pair[:2]).intersection(removed)]
        return replace(self, confused=pairs)


def from_separate(guesses: Sequence[Guess], classes: int) -> Estimate | None:
    """Photos from `index calibrate` are later photos, so their accuracy is the estimate."""
    if not _can_tell(len(guesses), len({guess.actual for guess in guesses}), classes):
        return None
    right, count = sum(guess.actual == guess.predicted for guess in guesses), len(guesses)
    return Estimate(right / count, wilson_interval(right, count), count, _confused(guesses))


def from_folds(
    runs: Sequence[Sequence[Guess]], sizes: np.ndarray, covered: int, independent: int
) -> Estimate | None:
    """Average easier and harder runs over the same enrolled photos. The interval spans theirs.

    Every class counts alike, whatever its size. The photos were drawn from `covered` classes, and
    are worth no more than so many `independent` ones.
    """
    if not _can_tell(len(runs[0]), covered, len(sizes)):
        return None
    actual = np.array([guess.actual for guess in runs[0]])
    weights = 1 / np.bincount(actual)[actual]
    worth = min(independent, weights.sum() ** 2 / np.square(weights).sum())  # In equal photos.
    rates = [_with_all_photos(run, weights, sizes) for run in runs]
    ends = [float(end) for rate in rates for end in wilson_interval(rate * worth, worth)]
    low, copied = min(ends), float(np.average([g.copied for g in runs[-1]], weights=weights))
    if flattered := copied > MOST_COPIED:  # Those photos prove nothing beyond chance.
        low = min(low, (1 - copied) * low + copied / len(sizes))
    interval = [low, max(ends)]
    return Estimate(float(np.mean(rates)), interval, len(actual), _confused(runs[0]), flattered)


def _can_tell(images: int, covered: int, classes: int) -> bool:
    return images >= FEWEST_IMAGES and covered >= max(2, LEAST_COVERED * classes)


def _with_all_photos(run: Sequence[Guess], weights: np.ndarray, sizes: np.ndarray) -> float:
    """Return a run's accuracy, as it would be with the photos that a typical class really has."""
    right = np.average([guess.actual == guess.predicted for guess in run], weights=weights)
    classmates = [guess.classmates for guess in run]
    lacking = np.log(sizes).mean() - np.average(np.log(classmates), weights=weights)
    return float(right / (right + (1 - right) * np.exp(-LEARNING * lacking)))


def _confused(guesses: Sequence[Guess]) -> list[list[int]]:
    pairs = Counter(
        (min(guess.actual, guess.predicted), max(guess.actual, guess.predicted))
        for guess in guesses
        if guess.actual != guess.predicted
    )
    return [[*pair, times] for pair, times in pairs.most_common(CONFUSED_PAIRS)]
