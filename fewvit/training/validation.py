"""Accuracy on what was held out."""

from collections.abc import Sequence

import numpy as np
import torch

from fewvit.answers import read_out
from fewvit.data.example import Example
from fewvit.errors import FewvitError, log, plural
from fewvit.heads.contract import fit_soundly
from fewvit.heads.episodes import episode_accuracies
from fewvit.training.plan import Plan
from fewvit.training.step import Step
from fewvit_episodes import EpisodeSampler, SamplingError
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
        self._sampler: EpisodeSampler | None = None
        self.description = plural(len(self._numbers), "held-out image")
        trained = positions(examples[i].label for i in plan.train)
        if settings.split == "classes":
            self._sample_episodes([examples[i].group for i in self._numbers], plan)
            if seen := trained.keys() & set(self._labels):
                log.warning(
                    f"{plural(len(seen), 'validation class')} are trained on too, which flatters."
                )
        # What a head without `decode` is fitted on, to name held-out images.
        shots = max(1, MOST_IMAGES // len(trained))
        self._support = {name: plan.train[rows[:shots]] for name, rows in trained.items()}

    def _sample_episodes(self, groups: list[str | None], plan: Plan) -> None:
        shots = plan.settings.shots.low
        small = too_small(self._labels, shots, 1, groups)
        queries = max(
            q
            for q in range(1, MOST_QUERIES + 1)
            if too_small(self._labels, shots, q, groups) == small
        )
        ways = max(2, min(MOST_WAYS, len(set(self._labels)) - len(small)))
        try:
            self._sampler = EpisodeSampler(self._labels, ways, shots, queries, groups=groups)
        except SamplingError as error:
            raise FewvitError(f"Cannot validate: {error}. Give --val more images.") from None
        self.description = f"{ways}-way {shots}-shot episodes of held-out classes"

    @torch.no_grad()
    def __call__(self) -> float:
        head = self._step.model.eval().head
        embeddings = self._step.embed_plain(self._numbers)
        if not embeddings.isfinite().all():
            return float("nan")
        if self._sampler is not None:
            return float(episode_accuracies([head], embeddings, self._sampler, EPISODES).mean())
        if (reading := head.decode(embeddings)) is not None:
            rows = reading.logits.float().cpu().numpy()
            predicted = [read_out(row, reading.symbols, 1, None).label for row in rows]
        else:
            sizes = torch.tensor([len(rows) for rows in self._support.values()])
            support = self._step.embed_plain(np.concatenate(list(self._support.values())))
            memory = fit_soundly(head, support, torch.repeat_interleave(sizes).to(support.device))
            names = list(self._support)
            predicted = [names[c] for c in memory.logits(embeddings.cpu().numpy()).argmax(1)]
        return float(np.mean([a == b for a, b in zip(predicted, self._labels, strict=True)]))
