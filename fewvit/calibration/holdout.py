"""Calibration without separate photos: enrolled images take turns at being held out.

Up to five folds each hide some photos, and fit the rest. A second run also hides each photo's most
similar classmate. The first is too optimistic and the second too pessimistic, so the temperature
and the threshold lie midway. The threshold takes only the second for classes with look-alikes, or
if there are few photos.
"""

from dataclasses import replace
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

from fewvit.arrays import unit
from fewvit.calibration.calibration import (
    DEFAULT_KEEP,
    MOST_IMAGES,
    Calibration,
    Outcome,
    calibrate,
    fit_temperature,
    outcomes,
    threshold_for,
)
from fewvit.calibration.estimate import Estimate, Guess, from_folds
from fewvit.calibration.folds import (
    FEWEST_MATES,
    Exposure,
    Fold,
    Trial,
    can_be_held_out,
    deal_folds,
    made_fair,
    without_closest_mates,
)
from fewvit.heads.fitter import Fitter
from fewvit.heads.ranking import lead_of
from fewvit.heads.support import Support
from fewvit_episodes.sampler import group_keys, positions

BEYOND_THRESHOLD = 20  # Held-out images. Once so many can fall below it, no more folds are fitted.
FEW = 20  # Held-out images. None of them need lie below the threshold.
ONE_FOLD_ABOVE = 50_000  # Images. Each fold is a whole fit.
MOST_DRIFT = 2.0  # Fewer photos alone do not change a memory's lead by such a factor.
SHARPENING = 0.4  # The best temperature falls about as photos per class to the minus this.
NEAR_COPY = 0.92  # A cosine, around the mean of the enrolled photos.


class Held(NamedTuple):
    """How a held-out photo fared."""

    outcome: Outcome
    guess: Guess
    lead: float  # Of the memory that judged it: see `lead_of`.


Run = dict[int, Held]  # By the photo's row.


class HeldOut(NamedTuple):
    runs: list[Run]  # Of the same photos.
    classes: int  # How many classes those were drawn from.
    independent: int  # How many photos they are worth: those of one class and group count as one.


def hold_out(
    fitter: Fitter, support: Support, exposure: Exposure, keep: float = DEFAULT_KEEP
) -> HeldOut:
    """Return a plain run, and then a harder one if the classes are large enough.

    Enrolled photos often come in near-identical pairs. Splitting those makes confidence too low
    for more photos of the same kind, and keeping them makes it too high for another day's.

    No photo is judged by weights that have seen it. Where that rules out most of a class, the
    trials of a tuning stand in.
    """
    enough = round(BEYOND_THRESHOLD / (1 - max(keep, DEFAULT_KEEP)))
    if len(support.classes) > ONE_FOLD_ABOVE:
        enough = 1
    unseen = exposure.unseen(support)
    folds = deal_folds(support, MOST_IMAGES, enough, unseen)
    runs = [cross_validate(fitter, support, folds)]
    if np.bincount(support.classes).max(initial=0) > 1 + FEWEST_MATES:
        apart = [without_closest_mates(support, fold) for fold in folds]
        runs.append(cross_validate(fitter, support, apart))
    mostly_seen = np.bincount(support.classes, unseen) < np.bincount(support.classes, ~unseen)
    if (wanted := mostly_seen[support.classes] & ~unseen).any():
        for trial in exposure.trials:
            for run, more in zip(runs, on_trial(fitter, support, trial, wanted), strict=False):
                run.update(more)
    drawn = np.append(np.flatnonzero(unseen & can_be_held_out(support)), list(runs[0]))
    keys = group_keys(len(support.classes), support.groups)
    independent = len({(held.guess.actual, keys[row]) for row, held in runs[0].items()})
    return HeldOut(runs, len(np.unique(support.classes[drawn.astype(int)])), independent)


def does_harm(without: HeldOut, with_pile: HeldOut) -> bool:
    """Whether the same held-out photos fare worse with a pile, by more than a deviation."""
    changes = np.zeros(len(without.runs[0]))
    for before, after in zip(without.runs, with_pile.runs, strict=True):
        right = [[run[row].outcome.rank == 0 for row in without.runs[0]] for run in (before, after)]
        changes += np.diff(np.array(right, float), axis=0)[0]
    return bool(changes.sum() < -np.linalg.norm(changes))


def on_trial(fitter: Fitter, support: Support, trial: Trial, wanted: np.ndarray) -> list[Run]:
    """A trial held out look-alikes together. They go in turn in the plain run, and then at once."""
    support, held_out = trial.applied_to(support)
    rows = np.flatnonzero(held_out & wanted).tolist()
    at_once = made_fair(support, Fold(rows, np.flatnonzero(held_out).tolist()))
    judged = np.isin(np.arange(len(wanted)), at_once.judged)
    plain = cross_validate(fitter, support, deal_folds(support, len(rows), len(rows), judged))
    return [plain, cross_validate(fitter, support, [Fold(list(plain), at_once.hidden)])]


def calibrate_on_enrolled(
    held_out: HeldOut,
    sizes: np.ndarray,
    lead: float,
    score: str,
    keep: float = DEFAULT_KEEP,
    slack: float = 0.0,
) -> Calibration:
    """The temperature lies midway, and is lowered since the final memory has more photos.

    The threshold lies midway too, but ignores the plain run for the classes that have near-copies,
    or for all if the photos are few. `sizes` are the classes'.

    A head may choose another metric in a fold than for the final memory, which shows in its `lead`.
    Such a fold's logits are rescaled. Its similarities cannot be, so "unknown" then goes by the
    nearest photo, and not by the usual `score`.
    """
    runs = held_out.runs
    guesses = [held.guess for run in runs for held in run.values()]
    with_copies = {guess.actual for guess in guesses if guess.copied}
    is_few = held_out.independent < FEW
    harder = [held.outcome for held in runs[-1].values()]
    easier = [
        held.outcome if is_few or held.guess.actual in with_copies else runs[0][row].outcome
        for row, held in runs[-1].items()
    ]
    is_mixed = any(_is_unlike(held, lead) for run in runs for held in run.values())
    score = "image" if is_mixed else score
    result = calibrate(harder, score, keep=keep, independent=held_out.independent, slack=slack)
    if result.threshold is None:
        return result
    higher = threshold_for(easier, score, keep, held_out.independent, slack)
    temperatures = [fit_temperature([_rescaled(h, lead) for h in run.values()]) for run in runs]
    # Where a class has near-copies, its count overstates what a fold lacked.
    shown = [1 if g.actual in with_copies else g.classmates / sizes[g.actual] for g in guesses]
    sharpening = geometric_mean(shown) ** SHARPENING
    temperature = geometric_mean(temperatures) * sharpening
    return replace(result, temperature=temperature, threshold=(result.threshold + higher) / 2)


def _is_unlike(held: Held, lead: float) -> bool:
    return max(held.lead, lead) > MOST_DRIFT * min(held.lead, lead) > 0


def _rescaled(held: Held, lead: float) -> Outcome:
    if not _is_unlike(held, lead):
        return held.outcome
    return held.outcome._replace(logits=held.outcome.logits * (lead / held.lead))


def estimate_on_enrolled(held_out: HeldOut, sizes: np.ndarray) -> Estimate | None:
    guesses = [[held.guess for held in run.values()] for run in held_out.runs]
    return from_folds(guesses, sizes, held_out.classes, held_out.independent)


def cross_validate(fitter: Fitter, support: Support, folds: list[Fold]) -> Run:
    """Score each fold's rows against a memory that was fitted without them."""
    found: Run = {}
    for judged, hidden in folds:
        if judged:
            vectors, truths = support.vectors[judged], support.classes[judged].tolist()
            with support.without(hidden) as rest:
                found.update(zip(judged, _judge(fitter, rest, vectors, truths), strict=True))
    return found


def _judge(fitter: Fitter, rest: Support, vectors: np.ndarray, truths: list[int]) -> list[Held]:
    sizes = np.bincount(rest.classes).tolist()
    _, gallery = fitter.gallery(rest)
    rankings = gallery.rankings(vectors, in_bulk=True)
    judged, lead = outcomes(rankings, truths, vectors, rest.vectors_of), lead_of(gallery, rest)
    each = zip(truths, judged, _copied(rest, vectors, truths), strict=True)
    return [Held(o, Guess(truth, o.best, sizes[truth], copied), lead) for truth, o, copied in each]


def _copied(rest: Support, vectors: np.ndarray, truths: list[int]) -> list[bool]:
    """Say which held-out photos have a near-copy among their classmates."""
    centre, copied = rest.vectors.mean(0), np.zeros(len(truths), bool)
    for number, rows in positions(truths).items():
        cosines = unit(vectors[rows] - centre) @ unit(rest.vectors_of(number) - centre).T
        copied[rows] = cosines.max(1) > NEAR_COPY
    return copied.tolist()
