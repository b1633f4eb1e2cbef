"""Scoring heads on sampled episodes, many at once."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress

import numpy as np
import torch
from torch import Tensor, nn

from fewvit.errors import FewvitError
from fewvit.heads.contract import Head, fit_soundly
from fewvit_episodes import Draw, EpisodeSampler
from fewvit_episodes.sampler import positions

VALUES_AT_ONCE = 2**20  # A few megabytes of embeddings, which stay in a CPU's cache.


@torch.no_grad()
def episode_accuracies(
    heads: Sequence[Head], embeddings: Tensor, sampler: EpisodeSampler, episodes: int
) -> np.ndarray:
    """Return (heads, episodes) accuracies."""
    accuracies, vectorised = np.empty((len(heads), episodes)), [True] * len(heads)
    for numbers, shape, support, query in _stacks(embeddings, sampler, episodes):
        labels = torch.from_numpy(shape.support_labels).to(embeddings.device)
        for row, head in enumerate(heads):
            if numbers[0] == 0:
                fit_soundly(head, support[0], labels)
            logits, vectorised[row] = _logits(head, support, labels, query, vectorised[row])
            if logits.isnan().any() or logits.shape[-1] != len(shape.classes):
                raise FewvitError(
                    f"The head {type(head).__name__} scores NaN, or not one score for each class. "
                    "Try `fewvit heads check`."
                )
            right = logits.cpu().numpy().argmax(-1) == shape.query_labels
            accuracies[row, numbers] = right.mean(1)
    return accuracies


def _stacks(
    embeddings: Tensor, sampler: EpisodeSampler, episodes: int
) -> Iterator[tuple[np.ndarray, Draw, Tensor, Tensor]]:
    """Yield episodes of one shape: their numbers, one whose labels all share, and both sides."""

    def stack(rows: list[np.ndarray]) -> Tensor:
        indices = torch.from_numpy(np.stack(rows)).to(embeddings.device)
        return nn.functional.embedding(indices, embeddings)

    first = sampler[0]
    step = max(1, VALUES_AT_ONCE // (embeddings.shape[1] * (len(first.support) + len(first.query))))
    for start in range(0, episodes, step):
        draws = [sampler[episode] for episode in range(start, min(start + step, episodes))]
        for rows in positions((len(draw.classes), len(draw.support)) for draw in draws).values():
            alike = [draws[row] for row in rows]
            support, query = stack([d.support for d in alike]), stack([d.query for d in alike])
            yield start + np.array(rows), alike[0], support, query


def _logits(
    head: Head, support: Tensor, labels: Tensor, query: Tensor, vectorised: bool
) -> tuple[Tensor, bool]:
    """Score stacked episodes: all at once if the head's `fit` allows it. Say whether it did."""

    def score(support: Tensor, query: Tensor) -> Tensor:
        return head.fit(support, labels).logits(query)

    if vectorised:
        # vmap refuses branches on values, randomness and autograd, and some libraries print as
        # they fail. A real fault recurs below.
        with (
            suppress(Exception),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
        ):
            return torch.vmap(score)(support, query), True
    return torch.stack(list(map(score, support, query))), False
