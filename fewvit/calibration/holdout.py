"""Calibration without separate photos: enrolled images take turns at being held out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from statistics import geometric_mean
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fewvit.calibration.calibration import (
    DEFAULT_KEEP,
    MOST_IMAGES,
    Calibration,
    calibrate,
    fit_temperature,
    usual_score,
)
from fewvit.calibration.estimate import Estimate, Guess, from_folds
from fewvit.calibration.outcomes import Outcome, outcomes
from fewvit.heads.ranking import lead_of
from fewvit.heads.support import Support
from fewvit.system.arrays import unit
from fewvit_episodes.sampler import positions

if TYPE_CHECKING:
    from fewvit.models.fitter import Fitter

FOLDS = 5
FEWEST_MATES = 2
BEYOND_THRESHOLD = 20  # Held-out images. Once so many can fall below it, no more folds are fitted.
ONE_FOLD_ABOVE = 50_000  # Images. Each fold is a whole fit.
MOST_DRIFT = 2.0  # Fewer photos alone do not change a memory's lead by such a factor.
SHARPENING = 0.4  # The best temperature falls about as photos per class to the minus this.
NEAR_COPY = 0.92  # A cosine, around the mean of the enrolled photos.
TOGETHER_ABOVE = 10_000  # References. Below this, one thread scores a fold in a moment.


class Held(NamedTuple):
    """How a held-out photo fared."""

    outcome: Outcome
    guess: Guess
    lead: float  # Of the memory that judged it: see `lead_of`.


Run = dict[int, Held]  # By the photo's row.


def hold_out(fitter: Fitter, support: Support, keep: float = DEFAULT_KEEP) -> list[Run]:
    """Return a plain run, and then a harder one if the classes are large enough.

    Enrolled photos often come in near-identical pairs. Splitting those makes confidence too low
    for more photos of the same kind, and keeping them makes it too high for another day's.
    """
    enough = round(BEYOND_THRESHOLD / (1 - max(keep, DEFAULT_KEEP)))
    if len(support.classes) > ONE_FOLD_ABOVE:
        enough = 1
    folds = deal_folds(support, MOST_IMAGES, enough)
    can_split = np.bincount(support.classes).max() > 1 + FEWEST_MATES
    kinds = (False, True) if can_split else (False,)
    return [cross_validate(fitter, support, folds, apart) for apart in kinds]


def calibrate_on_enrolled(
    runs: list[Run], sizes: np.ndarray, lead: float, keep: float = DEFAULT_KEEP
) -> Calibration:
    """The temperature lies midway, and is lowered since the final memory has more photos.

    The threshold takes the harder run, to lose no known images. `sizes` are the classes'.

    A head may choose another metric in a fold than for the final memory, which shows in its `lead`.
    Such a fold's logits are rescaled. Its similarities cannot be, so "unknown" then goes by the
    nearest photo.
    """
    scaled = [[_rescaled(held, lead) for held in run.values()] for run in runs]
    is_mixed = any(_is_unlike(held, lead) for held in runs[-1].values())
    result = calibrate(scaled[-1], "image" if is_mixed else usual_score(len(sizes)), keep=keep)
    if result.kind == "none":
        return result
    temperatures = [*map(fit_temperature, scaled[:-1]), result.temperature]
    # Where a class has near-copies, its count overstates what a fold lacked.
    guesses = [held.guess for run in runs for held in run.values()]
    with_copies = {guess.actual for guess in guesses if guess.copied}
    shown = [1 if g.actual in with_copies else g.classmates / sizes[g.actual] for g in guesses]
    sharpening = geometric_mean(shown) ** SHARPENING
    return replace(result, temperature=geometric_mean(temperatures) * sharpening)


def _is_unlike(held: Held, lead: float) -> bool:
    return max(held.lead, lead) > MOST_DRIFT * min(held.lead, lead) > 0


def _rescaled(held: Held, lead: float) -> Outcome:
    if not _is_unlike(held, lead):
        return held.outcome
    return held.outcome._replace(logits=held.outcome.logits * (lead / held.lead))


def estimate_on_enrolled(
    runs: list[Run], support: Support, trained_on: Collection[str]
) -> Estimate | None:
    """Leave out the photos whose short hashes the model was `trained_on`."""
    sizes = np.bincount(support.classes)
    fair = sizes[support.classes] > 1
    if trained_on:
        fair &= ~np.isin([content[:16] for content in support.hashes], list(trained_on))
    guesses = [[held.guess for row, held in run.items() if fair[row]] for run in runs]
    return from_folds(guesses, sizes, covered=len(np.unique(support.classes[fair])))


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


def cross_validate(fitter: Fitter, support: Support, folds: list[list[int]], apart: bool) -> Run:
    """Score each fold's rows against a memory that was fitted without them.

    With `apart`, each one's closest classmate is left out too, if its class keeps two others.
    """
    found: Run = {}
    for held in folds:
        vectors, truths = support.vectors[held], support.classes[held].tolist()
        with support.without(held + (_closest_mates(support, held) if apart else [])) as rest:
            found.update(zip(held, _judge(fitter, rest, vectors, truths), strict=True))
    return found


def _judge(fitter: Fitter, rest: Support, vectors: np.ndarray, truths: list[int]) -> list[Held]:
    sizes = np.bincount(rest.classes).tolist()
    gallery = fitter.gallery(rest, np.arange(len(sizes)))
    rankings = gallery.rankings(vectors, together=len(gallery.memory.references) > TOGETHER_ABOVE)
    judged, lead = outcomes(rankings, truths, vectors, rest.vectors_of), lead_of(gallery, rest)
    return [
        Held(outcome, Guess(truth, outcome.best, sizes[truth], copied), lead)
        for truth, outcome, copied in zip(
            truths, judged, _copied(rest, vectors, truths), strict=True
        )
    ]


def _copied(rest: Support, vectors: np.ndarray, truths: list[int]) -> list[bool]:
    """Say which held-out photos have a near-copy among their classmates."""
    centre, copied = rest.vectors.mean(0), np.zeros(len(truths), bool)
    for number, rows in positions(truths).items():
        cosines = unit(vectors[rows] - centre) @ unit(rest.vectors_of(number) - centre).T
        copied[rows] = cosines.max(1) > NEAR_COPY
    return copied.tolist()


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
