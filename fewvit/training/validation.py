"""Accuracy on what was held out, and the verdict on whether training raised it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from fewvit.datasets.examples import Example
from fewvit.errors import FewvitError, log, plural
from fewvit.heads import calls
from fewvit.results import read_out
from fewvit.training.checkpoint import Run
from fewvit.training.episodes import draw_episodes, right_answers, shuffled
from fewvit.training.plan import Plan
from fewvit.training.step import Step
from fewvit_episodes import Draw, EpisodeSampler, SamplingError
from fewvit_episodes.sampler import positions, too_small

MOST_IMAGES = 1000
MOST_WAYS = 20
MOST_QUERIES = 5
EPISODES = 100


class Validator:
    """Calls give the same test each time: episodes of unseen classes, or held-out images."""

    def __init__(self, examples: Sequence[Example], plan: Plan, step: Step) -> None:
        self._step = step
        settings = plan.settings
        rng = np.random.default_rng(settings.seed)
        by_class = list(positions(examples[i].label for i in plan.held_out).values())
        most = max(2 * (settings.shots.high + settings.queries), MOST_IMAGES // len(by_class))
        picks = np.concatenate(
            [rng.permutation(by_class[c])[:most] for c in rng.permutation(len(by_class))]
        )
        self._numbers = plan.held_out[picks[:MOST_IMAGES]]
        self._labels = [examples[i].label for i in self._numbers]
        self.images = len(self._numbers)
        self._draws: list[Draw] = []
        self.description = plural(len(self._numbers), "held-out image")
        trained = positions(examples[i].label for i in plan.train)
        if settings.split == "classes":
            self._sample_episodes([examples[i].group for i in self._numbers], plan)
            if seen := trained.keys() & set(self._labels):
                log.warning(
                    f"{plural(len(seen), 'validation class')} are trained on too, so the "
                    "validation will look too good."
                )
        # What a head without `decode` is fitted on, to name held-out images.
        shots = max(1, MOST_IMAGES // len(trained))
        self._support = {name: plan.train[rows[:shots]] for name, rows in trained.items()}

    def _sample_episodes(self, groups: list[str | None], plan: Plan) -> None:
        shots = plan.settings.shots.low
        small = too_small(self._labels, shots, 1, groups)
        counts = range(1, MOST_QUERIES + 1)
        queries = max(n for n in counts if too_small(self._labels, shots, n, groups) == small)
        ways = max(2, min(MOST_WAYS, len(set(self._labels)) - len(small)))
        try:
            sampler = EpisodeSampler(self._labels, ways, shots, queries, groups=groups)
            self._draws = draw_episodes(sampler, EPISODES)
        except SamplingError as error:
            raise FewvitError(f"Cannot validate: {error}. Give --val more images.") from None
        self.description = f"{ways}-way {shots}-shot episodes of held-out classes"

    @torch.no_grad()
    def __call__(self) -> list[float]:
        """Return a score for each held-out image. Their mean is the accuracy."""
        head = self._step.model.eval().head
        embeddings = self._step.embed_plain(self._numbers)
        if not embeddings.isfinite().all():
            return [math.nan]
        if self._draws:
            return _by_image(self._draws, right_answers(head, embeddings, self._draws))
        if (reading := calls.decode(head, embeddings)) is None:
            return self._against_trained_images(embeddings)
        rows = reading.logits.float().cpu().numpy()
        predicted = [read_out(row, reading.symbols, 1, None).label for row in rows]
        return [float(a == b) for a, b in zip(predicted, self._labels, strict=True)]

    def _against_trained_images(self, queries: Tensor) -> list[float]:
        """Score one episode, in which a label that was not trained on is always missed."""
        numbers = {name: number for number, name in enumerate(self._support)}
        sizes = [len(rows) for rows in self._support.values()]
        support = self._step.embed_plain(np.concatenate(list(self._support.values())))
        draw = Draw(
            tuple(numbers),
            len(queries) + np.arange(len(support)),
            np.arange(len(sizes)).repeat(sizes),
            np.arange(len(queries)),
            np.array([numbers.get(name, -1) for name in self._labels]),
        )
        draws = [shuffled(draw, np.random.default_rng(0))]
        embeddings = torch.cat([queries, support])
        return _by_image(draws, right_answers(self._step.model.head, embeddings, draws))


def _by_image(draws: list[Draw], right: list[np.ndarray]) -> list[float]:
    """Episodes share their images, so it is the images that tell how sure a figure is."""
    queries = np.concatenate([draw.query for draw in draws])
    _, images = np.unique(queries, return_inverse=True)
    hits = np.bincount(images, np.concatenate(right))
    return (hits * len(hits) / len(queries)).tolist()


def summarise(run: Run, validation: str | None) -> dict[str, Any]:
    interval = gain_interval(run.before_scores, run.best_scores) if run.before_scores else None
    return {
        "episodes": run.episode,
        "seconds": round(run.seconds, 1),
        "before": run.before,
        "after": run.best,
        "gain_interval": interval,
        "verdict": _verdict(run, validation, interval),
    }


def gain_interval(before: list[float], after: list[float]) -> list[float]:
    """Return the paired 95% interval of the gain, from each image's two scores.

    The spread counts one more image that changed, or a few that all improved would prove a gain.
    """
    gains = np.subtract(after, before)
    count, mean = len(gains), gains.mean()
    freedom = max(count - 1, 1)
    variance = (np.square(gains - mean).sum() + 1) / freedom
    margin = stdtrit(freedom, 0.975) * np.sqrt(variance / count)
    return np.clip([mean - margin, mean + margin], -1, 1).tolist()


def _verdict(run: Run, validation: str | None, interval: list[float] | None) -> str:
    if run.before is None or run.best is None:
        return "Nothing was held out, so there is no verdict. The last weights are kept."
    figures = f"Accuracy on {validation}: {run.before:.1%} before, {run.best:.1%} after"
    if not run.best_episode:
        return f"{figures}. Training did not help, so the starting weights are kept."
    outcome = "helped" if interval and interval[0] > 0 else "made no measurable difference"
    if interval:
        low, high = (f"{100 * end:+.1f}" for end in interval)
        figures += f" (a gain of {low} to {high} points, at 95%)"
    return f"{figures}. Training {outcome}; the weights of episode {run.best_episode} are kept."
