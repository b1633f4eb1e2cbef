"""Photos whose label the other photos contradict."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fewvit.arrays import log_softmax
from fewvit.calibration.calibration import fit_temperature
from fewvit.calibration.folds import Trial, deal_folds
from fewvit.calibration.holdout import cross_validate, on_trial
from fewvit.heads.fitter import Fitter
from fewvit.heads.support import Support

# A wrong label often has no clear rival, and a hard photo does. So this goes by how unlikely the
# photo's own label is: as a share of chance, among so many classes at most.
IMPLAUSIBLE = 0.25
MOST_CLASSES = 50
# With fewer photos, one wrong label flattens all the probabilities. Each mistake is listed then.
ENOUGH_PHOTOS = 20


class Suspect(NamedTuple):
    row: int
    likely: int  # The class's number.
    probability: float
    own_probability: float


def find_suspects(fitter: Fitter, support: Support, trials: Sequence[Trial] = ()) -> list[Suspect]:
    """List the least plausible label first.

    Tuned weights have learned the wrong labels too, so their trials judge what they can.
    """
    count = len(support.classes)
    found = cross_validate(fitter, support, deal_folds(support, count, count))
    for trial in trials:
        found |= on_trial(fitter, support, trial, np.ones(count, bool))[0]
    # A head may choose another metric in each fold, and so give logits of another size.
    outcomes = {
        row: outcome._replace(logits=outcome.logits / (lead or 1))
        for row, (outcome, _, lead) in found.items()
    }
    temperature = fit_temperature(list(outcomes.values()))
    threshold, suspects = IMPLAUSIBLE / min(support.classes.max() + 1, MOST_CLASSES), []
    for row, outcome in outcomes.items():
        probabilities = np.exp(log_softmax(outcome.logits / temperature))
        own = float(probabilities[min(outcome.rank, len(probabilities) - 1)])
        if outcome.rank and (own < threshold or count < ENOUGH_PHOTOS):
            suspects.append(Suspect(row, outcome.best, float(probabilities[0]), own))
    return sorted(suspects, key=lambda suspect: (suspect.own_probability, suspect.row))
