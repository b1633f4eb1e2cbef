"""From held-out images to a temperature, an "unknown" threshold and a shortlist cutoff."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from fewvit.arrays import log_softmax, unit
from fewvit.calibration.metrics import auroc
from fewvit.calibration.promise import promise
from fewvit.heads.ranking import PATCHES, Ranking, certainty, familiarity
from fewvit_episodes.sampler import positions

KEPT_LOGITS = 256
SCORES = ("contrast", "similarity", "image")  # The ways to measure familiarity.

Enrolled = Callable[[int], np.ndarray]  # Gives the embeddings of a class, by its id.
DEFAULT_KEEP = 0.95
DEFAULT_COVERAGE = 0.9
FEWEST_IMAGES = 3
MOST_IMAGES = 2000
# How far familiarity may fall, in standard deviations, if an int8 graph enrolled the photos and
# another engine answers, or the reverse. `benchmarks/trust.py engines` measures it.
ENGINE_SLACK = 0.05


class Outcome(NamedTuple):
    """What calibration keeps of one held-out image."""

    logits: np.ndarray  # The highest, in order.
    rank: int  # Where the true class stands in them; past their end if it is not there.
    best: int  # The id of the class that won.
    familiarity: dict[str, float]


def outcomes(
    rankings: Iterable[Ranking],
    truths: Sequence[int | None],
    vectors: np.ndarray,
    enrolled: Enrolled,
) -> Iterator[Outcome]:
    """Judge held-out images."""
    true_ids = np.array([-1 if truth is None else truth for truth in truths])
    for ranking in rankings:
        logits = ranking.logits
        count = min(KEPT_LOGITS, logits.shape[1])
        highest = -np.sort(-np.partition(logits, -count, axis=1)[:, -count:], axis=1)
        winners = ranking.ids[logits.argmax(1)].tolist()
        scores = familiarity(highest.astype(float) / ranking.scale)
        if len((shown := ranking.of_photos()).ids):
            likeliest = shown.ids[shown.logits.argmax(1)].tolist()
            scores["image"] = _closest_cosines(vectors[ranking.rows], likeliest, enrolled)
        for row, rank in enumerate(_ranks(ranking, true_ids[ranking.rows]).tolist()):
            own = {name: float(values[row]) for name, values in scores.items()}
            yield Outcome(highest[row], min(rank, count), winners[row], own)


def _ranks(ranking: Ranking, true_ids: np.ndarray) -> np.ndarray:
    """Count the classes that come before the true one, or all of them if it was not scored."""
    is_true = ranking.ids == true_ids[:, None]
    places = is_true.argmax(1)[:, None]
    true_logits = np.take_along_axis(ranking.logits, places, 1)
    earlier = np.arange(len(ranking.ids)) < places
    ahead = (ranking.logits > true_logits) | (earlier & (ranking.logits == true_logits))
    return np.where(is_true.any(1), ahead.sum(1), len(ranking.ids))


def _closest_cosines(vectors: np.ndarray, winners: list[int], enrolled: Enrolled) -> np.ndarray:
    cosines = np.empty(len(vectors))
    for class_id, rows in positions(winners).items():
        cosines[rows] = (unit(vectors[rows]) @ unit(enrolled(class_id)).T).max(1)
    return cosines


@dataclass(frozen=True)
class Calibration:
    kind: Literal["none", "single", "enrolled", "separate"] = "none"
    images: int = 0
    temperature: float = 1.0
    score: str = "contrast"
    keep: float = DEFAULT_KEEP
    threshold: float | None = None
    coverage: float | None = None
    cutoff: float | None = None  # The lowest probability that makes the shortlist.
    unknown_rejected: float | None = None  # Of the strangers given to `index calibrate`.
    max_error: float | None = None  # Among sure answers, as asked. The rest go with it.
    sure_above: float | None = None  # The certainty that they exceed. None if no answer is sure.
    sure_share: float | None = None  # Of the calibration photos.
    independent: int | None = None  # How many of those count: one for each group of a class.
    last_class: int = 0  # The id of the newest class that can be sure.

    def certainty_needed(self, class_id: int) -> float:
        """Return what an answer with this class must exceed, to be sure."""
        return np.inf if self.sure_above is None or class_id > self.last_class else self.sure_above


@dataclass(frozen=True)
class Rates:
    """What `index calibrate` was asked for."""

    keep: float  # The share of known images not to call unknown.
    coverage: float  # The share of shortlists that hold the truth.
    max_error: float | None = None  # The share of sure answers that may be wrong.
    last_class: int = 0  # Under `max_error`, the newest one then. No photo has tested a later one.


def usual_score(classes: int, own_logits: bool) -> str:
    """With one or two classes, a head's scores may say nothing but which is closer.

    So may its `own_logits` with any number: they could be log-probabilities.
    """
    return "contrast" if classes > 2 and not own_logits else "image"


def calibrate(
    known: Sequence[Outcome],
    score: str,
    strangers: Sequence[Outcome] = (),
    keep: float = DEFAULT_KEEP,
    coverage: float | None = None,
    independent: int | None = None,
    slack: float = 0.0,
) -> Calibration:
    """A `coverage` says that the images are separate from the enrolled ones.

    The `score` for "unknown" stands, unless `strangers` show that another is better. Images that
    come in bursts are worth fewer `independent` ones.
    """
    if len(known) < FEWEST_IMAGES:
        return Calibration(keep=keep)
    temperature = fit_temperature(known)
    if strangers:
        areas = {
            name: auroc(_scores(known, name), _scores(strangers, name))
            for name in known[0].familiarity
        }
        areas[score] += 0.25 / min(len(known), len(strangers)) ** 0.5  # A rival must win clearly.
        score = max(areas, key=areas.__getitem__)
    threshold = threshold_for(known, score, keep, independent or len(known), slack)
    cutoff = None
    if coverage is not None:
        truths = [np.append(np.exp(log_softmax(o.logits / temperature)), 0)[o.rank] for o in known]
        cutoff = _conformal(np.array(truths), coverage) or 0.0
    rejected = float((_scores(strangers, score) < threshold).mean()) if strangers else None
    kind: Literal["enrolled", "separate"] = "enrolled" if coverage is None else "separate"
    return Calibration(
        kind, len(known), temperature, score, keep, threshold, coverage, cutoff, rejected
    )


def with_promise(
    calibration: Calibration, judged: Sequence[Outcome], scale: float, rates: Rates
) -> Calibration:
    """Add what `sure` means. The outcomes are independent, and a stranger's rank is never 0."""
    if rates.max_error is None:
        return calibration
    known = _scores(judged, calibration.score)
    certainties = certainty(
        np.array([o.logits[:2] for o in judged]) / scale, known, calibration.score
    )
    is_barred = np.array([o.best > rates.last_class for o in judged])
    certainties[is_barred | (known < calibration.threshold)] = -np.inf
    above, share = promise(certainties, np.array([o.rank > 0 for o in judged]), rates.max_error)
    promised = replace(calibration, max_error=rates.max_error, last_class=rates.last_class)
    return replace(promised, sure_above=above, sure_share=share, independent=len(judged))


def without_promise(calibration: Calibration, rates: Rates | None) -> Calibration:
    """With no probes left, a promise that was asked for makes every answer unsure."""
    if not (rates and rates.max_error):
        return calibration
    return replace(calibration, max_error=rates.max_error, sure_share=0.0, independent=0)


def fit_temperature(outcomes: Sequence[Outcome]) -> float:
    """Minimise the log loss, as if one answer more had been wrong (Platt's correction).

    Without that, a few right answers in a row would drive every confidence to 1.
    """
    width = max((len(o.logits) for o in outcomes), default=0)
    if width < 2:
        return 1.0
    logits = np.empty((len(outcomes), width))
    for row, outcome in zip(logits, outcomes, strict=True):
        row[: len(outcome.logits)], row[len(outcome.logits) :] = outcome.logits, outcome.logits[-1]
    logits -= logits[:, :1]
    ranks = np.minimum([o.rank for o in outcomes], width - 1)
    rows, doubt = np.arange(len(logits)), 1 / (len(logits) + 2)
    wanted = ((1 - doubt) * logits[rows, ranks] + doubt * logits[rows, (ranks == 0) * 1]).mean()
    middle = np.log(max(-logits[:, 1].mean(), 1e-9))
    low, high = middle - 8, middle + 8
    for _ in range(24):  # The loss is convex, so bisect for where its slope is zero.
        middle = (low + high) / 2
        weights = np.exp(logits / np.exp(middle))  # The highest logit is 0, so none overflows.
        expected = (np.einsum("ij,ij->i", weights, logits) / weights.sum(1)).mean()
        low, high = (middle, high) if expected > wanted else (low, middle)
    return float(np.exp(middle))


def _scores(outcomes: Sequence[Outcome], name: str) -> np.ndarray:
    return np.array([o.familiarity[name] for o in outcomes])


def _conformal(values: np.ndarray, share: float) -> float | None:
    """Return a bound that a new value reaches with probability `share`, if there are enough."""
    rank = int((1 - share) * (len(values) + 1) + 1e-9)
    return float(np.sort(values)[min(rank, len(values)) - 1]) if rank else None


def threshold_for(
    known: Sequence[Outcome], score: str, keep: float, independent: int, slack: float
) -> float:
    """Return the bound that a new image's `score` reaches with probability `keep`."""
    if score == PATCHES:  # It is measured from each class's limit.
        return 0.0
    scores = _scores(known, score)
    scores -= slack * scores.std()
    if (1 - keep) * (independent + 1) + 1e-9 >= 1:
        return float(np.quantile(scores, 1 - keep, method="weibull"))
    from scipy.special import stdtrit

    # Too few images to see the tail, so take it from Student's prediction interval.
    count = max(independent, FEWEST_IMAGES)
    spread = scores.std() * (count / (count - 1)) ** 0.5  # Bessel's correction.
    reach = stdtrit(count - 1, keep) * spread * (1 + 1 / count) ** 0.5
    return float(min(scores.min(), scores.mean() - reach))
