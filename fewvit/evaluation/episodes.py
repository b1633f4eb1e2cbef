"""Compare heads on the same episodes."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fewvit.data.dataset import Data, load_examples
from fewvit.errors import FewvitError, complain, listing
from fewvit.files import PathLike
from fewvit.head import Head
from fewvit.model import Model, embedder_of
from fewvit.options import Span, coerce
from fewvit.pairing import pair
from fewvit.runtime.embedding import embed, report_unreadable, vectors_of
from fewvit_episodes import Draw, EpisodeSampler, SamplingError
from fewvit_episodes.sampler import positions, too_small

VALUES_AT_ONCE = 2**20  # A few megabytes of embeddings, which stay in a CPU's cache.


def episode_eval(
    data: Data,
    *,
    heads: Sequence[str | type[Head]] = (),
    model: Model | PathLike | None = None,
    ways: int | str | None = None,
    shots: int | str = 1,
    queries: int | None = None,
    episodes: int = 600,
    seed: int = 0,
    strict: bool = False,
    device: str = "auto",
    **options: Any,
) -> list[dict[str, Any]]:
    """Score each head on the same seeded episodes, embedding each image once.

    `ways` and `queries` default to 5, or to as many as the data allows. Each row holds a 95%
    `interval`, and the paired `difference` from the best head with its own interval.
    """
    if episodes < 2:
        raise FewvitError("An interval needs at least 2 --episodes.")
    examples = load_examples(data, strict)
    embedding, fitters = pair(model, [heads] if isinstance(heads, str) else heads, options, device)
    results = list(embed(embedder_of(embedding), [example.image for example in examples]))
    report_unreadable(examples, {i: r.error for i, r in enumerate(results) if r.error}, strict)
    readable = [i for i, result in enumerate(results) if not result.error]
    labels, groups = [examples[i].label for i in readable], [examples[i].group for i in readable]
    support = coerce("shots", shots, Span)
    if queries is None:
        median = int(np.median(np.unique(labels, return_counts=True)[1]))
        queries = max(1, min(5, median - support.high))
    if small := too_small(labels, support.high, queries, groups):
        complain(
            f"Leaving out classes with under {support.high + queries} images: {listing(small)}.",
            strict,
        )
    span = coerce(
        "ways", max(2, min(5, len(set(labels)) - len(small))) if ways is None else ways, Span
    )
    vectors = torch.from_numpy(vectors_of([results[i] for i in readable]))
    try:
        sampler = EpisodeSampler(labels, span, support, queries, groups=groups, seed=seed)
        scores = episode_accuracies([f.head for f in fitters], vectors, sampler, episodes)
    except SamplingError as error:
        raise FewvitError(
            f"Cannot evaluate: {error}. Lower --ways, --shots or --queries."
        ) from None
    best = scores[scores.mean(1).argmax()]
    return [
        {
            "head": fitter.spec.name,
            "accuracy": float(row.mean()),
            "interval": np.clip(_interval(row), 0, 1).tolist(),
            "difference": float((row - best).mean()),
            "difference_interval": _interval(row - best),
            "ways": str(span),
            "shots": str(support),
            "queries": queries,
            "episodes": episodes,
        }
        for fitter, row in zip(fitters, scores, strict=True)
    ]


@torch.no_grad()
def episode_accuracies(
    heads: Sequence[Head], embeddings: Tensor, sampler: EpisodeSampler, episodes: int
) -> np.ndarray:
    """Return (heads, episodes) accuracies."""
    accuracies, vectorised = np.empty((len(heads), episodes)), [True] * len(heads)
    for numbers, shape, support, query in _stacks(embeddings, sampler, episodes):
        labels = torch.from_numpy(shape.support_labels).to(embeddings.device)
        for row, head in enumerate(heads):
            logits, vectorised[row] = _logits(head, support, labels, query, vectorised[row])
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


def _interval(values: np.ndarray) -> list[float]:
    margin = 1.96 * values.std(ddof=1) / len(values) ** 0.5
    return [float(values.mean() - margin), float(values.mean() + margin)]
