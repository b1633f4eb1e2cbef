"""How much of the tuned embedding to join to the untuned one. Held-out photos decide."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fewvit.arrays import log_softmax
from fewvit.calibration.calibration import fit_temperature
from fewvit.calibration.folds import Exposure, Trial
from fewvit.calibration.holdout import Run, estimate_on_enrolled, hold_out
from fewvit.heads.fitter import Fitter
from fewvit.heads.support import Support

# The tuned embedding's spread between photos, as a share of the untuned one's. Over 1 would serve
# the tuned classes a little better, and those that are added later far worse.
SHARES = (0.15, 0.25, 0.5, 0.75)
# The final weights learn from more photos than a trial's, and do best with so much more.
RAISE = 0.25
LEAST_GAIN = 0.05  # Of the error. One of several mixes often gains less by chance.


@dataclass(frozen=True)
class Mix:
    share: float
    weight: float  # The length of the tuned embedding.
    accuracy: float  # To expect on later photos.
    error: float  # The Brier score, which shows gains too small to change an answer.
    photos: int  # How many were held out.


def try_mixes(fitter: Fitter, support: Support, exposure: Exposure) -> list[Mix]:
    """Judge no tuning and then each share, if the trials allow. Their vectors have length 1."""
    spread = np.mean([_spread(trial.tuned) for trial in exposure.trials])
    even = _spread(support.vectors) / max(float(spread), 1e-6)
    wide, mixes = widened(support, exposure.trials[0].tuned.shape[1]), []
    for share in (0.0, *SHARES):
        weighed = replace(exposure, trials=scaled(exposure.trials, share * even))
        held_out = hold_out(fitter, wide, weighed)
        estimate = estimate_on_enrolled(held_out, np.bincount(support.classes))
        if estimate is None:
            return []
        error = float(np.mean([_brier_score(run) for run in held_out.runs]))
        mixes.append(Mix(share, share * even, estimate.accuracy, error, estimate.images))
    return mixes


def best_of(mixes: Sequence[Mix]) -> Mix:
    """The first is untuned, and wins unless another is as accurate and clearly has less error."""
    untuned, *others = mixes
    enough = (1 - LEAST_GAIN) * untuned.error
    better = [mix for mix in others if mix.accuracy >= untuned.accuracy and mix.error < enough]
    return min(better, key=lambda mix: mix.error, default=untuned)


def raised(mix: Mix) -> Mix:
    """Return the mix for the final weights, given the trials' best. Its figures stay theirs."""
    share = mix.share + RAISE
    return replace(mix, share=share, weight=mix.weight * share / mix.share)


def scaled(trials: Sequence[Trial], weight: float) -> list[Trial]:
    return [replace(trial, tuned=np.float32(weight) * trial.tuned) for trial in trials]


def widened(support: Support, width: int) -> Support:
    """Add zeros where the tuned embedding will stand."""

    def pad(vectors: np.ndarray) -> np.ndarray:
        return np.concatenate([vectors, np.zeros((*vectors.shape[:-1], width), "f4")], axis=-1)

    views = None if support.views is None else pad(support.views)
    return replace(support, vectors=pad(support.vectors), views=views)


def _spread(vectors: np.ndarray) -> float:
    return float(vectors.var(0).sum() ** 0.5)


def _brier_score(run: Run) -> float:
    outcomes = [held.outcome for held in run.values()]
    temperature, errors = fit_temperature(outcomes), []
    for outcome in outcomes:
        gaps = np.append(np.exp(log_softmax(outcome.logits / temperature)), 0)
        gaps[outcome.rank] -= 1
        errors.append(np.square(gaps).sum())
    return float(np.mean(errors))
