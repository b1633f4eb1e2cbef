"""Photos whose label the other photos contradict."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fewvit.calibration.calibration import fit_temperature
from fewvit.calibration.exposure import Trial
from fewvit.calibration.folds import deal_folds
from fewvit.calibration.holdout import cross_validate, on_trial
from fewvit.heads.support import Support
from fewvit.models.fitter import Fitter
from fewvit.system.arrays import log_softmax

DOUBT = 0.8  # How sure the other photos must be of another label.


class Suspect(NamedTuple):
    row: int
    likely: int  # The class's number.
    probability: float


def find_suspects(fitter: Fitter, support: Support, trials: Sequence[Trial] = ()) -> list[Suspect]:
    """Tuned weights have learned the wrong labels too, so their trials judge what they can."""
    count = len(support.classes)
    found = cross_validate(fitter, support, deal_folds(support, count, count))
    for trial in trials:
        found |= on_trial(fitter, support, trial, np.ones(count, bool))[0]
    temperature = fit_temperature([held.outcome for held in found.values()])
    mistaken = [
        Suspect(row, outcome.best, float(np.exp(log_softmax(outcome.logits / temperature))[0]))
        for row, (outcome, *_) in sorted(found.items())
        if outcome.rank
    ]
    return [suspect for suspect in mistaken if suspect.probability >= DOUBT]
