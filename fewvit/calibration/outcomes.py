"""How an image fared against a memory, and how familiar it looks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fewvit.arrays import unit
from fewvit.heads.ranking import Ranking
from fewvit_episodes.sampler import positions

KEPT_LOGITS = 256
RIVALS = 5
SCORES = ("contrast", "similarity", "image")  # The ways to measure familiarity.

Enrolled = Callable[[int], np.ndarray]  # Gives the embeddings of a class, by its id.


class Outcome(NamedTuple):
    """What calibration keeps of one held-out image."""

    logits: np.ndarray  # The highest, in order.
    rank: int  # Where the true class stands in them; past their end if it is not there.
    best: int  # The id of the class that won.
    familiarity: dict[str, float]


def familiarity(ranked: np.ndarray) -> dict[str, np.ndarray]:
    """Score how known some images look, from each one's highest similarities in order.

    A stranger that resembles a whole family of classes is as close to the runners-up as to the
    winner. `contrast` takes off half of that shared likeness, and so stays an absolute score.
    """
    best, rivals = ranked[:, 0].astype(float), ranked[:, 1 : 1 + RIVALS].astype(float)
    shared = rivals.sum(1) / max(1, rivals.shape[1])
    return {"contrast": best - shared / 2, "similarity": best}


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
        scores = familiarity(highest / ranking.scale)
        scores["image"] = _closest_cosines(vectors[ranking.rows], winners, enrolled)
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
