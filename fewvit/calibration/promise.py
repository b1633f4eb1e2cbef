"""Which answers are sure: selective prediction with a binomial bound on their error.

The bound is Geifman and El-Yaniv's, from "Selective Classification for Deep Neural Networks"
(2017). Thresholds are tried in a fixed sequence, as in Angelopoulos et al., "Learn then Test"
(2021), so that trying many costs no confidence.
"""

import math
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.9
# Of the photos. Among fewer, a single wrong label would end the sequence at its start.
FIRST_TRIED = 0.25


class Promise(NamedTuple):
    above: float | None  # The certainty that a sure answer exceeds. None if none can be sure.
    share: float


def photos_needed(max_error: float) -> int:
    """Return how many answers must be right, with none wrong, to promise this error."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-max_error))


def promise(certainties: np.ndarray, is_wrong: np.ndarray, max_error: float) -> Promise:
    """Take independent answers. One that may never be sure has a certainty of minus infinity."""
    from scipy.special import bdtr

    def proves(errors: int, answers: int) -> bool:
        return bool(bdtr(errors, answers, max_error) <= 1 - CONFIDENCE)

    order = np.argsort(-certainties, kind="stable")
    ranked, errors = certainties[order], np.cumsum(is_wrong[order])
    eligible, found = int(np.isfinite(ranked).sum()), Promise(None, 0.0)
    # A test is strongest at the counts where one more error has just become allowed.
    steps: list[int] = []
    for count in range(1, eligible):
        if proves(len(steps), count):
            steps.append(count)
    for step in [n for n in steps if n >= FIRST_TRIED * len(ranked)] + [eligible]:
        above = ranked[step] if step < eligible else ranked[:step].min(initial=np.inf) - 1e-6
        count = int((ranked > above).sum())  # Fewer than the step, if some are tied.
        if not (count and proves(errors[count - 1], count)):
            break
        found = Promise(float(above), count / len(ranked))
    return found
