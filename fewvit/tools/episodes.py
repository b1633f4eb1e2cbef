"""Compare heads on the same episodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fewvit.data.dataset import Data, load_examples
from fewvit.errors import FewvitError, complain, listing
from fewvit.heads.contract import Head
from fewvit.heads.episodes import episode_accuracies
from fewvit.models.model import Model, embedder_of
from fewvit.models.pairing import pair
from fewvit.runtime.embedding import embed, report_unreadable, vectors_of
from fewvit.settings.options import Span, coerce, whole_number
from fewvit.system.files import PathLike
from fewvit_episodes import EpisodeSampler, SamplingError
from fewvit_episodes.sampler import too_small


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
    episodes, seed = whole_number("episodes", episodes, 2), whole_number("seed", seed, 0)
    queries = None if queries is None else whole_number("queries", queries, 1)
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


def _interval(values: np.ndarray) -> list[float]:
    margin = 1.96 * values.std(ddof=1) / len(values) ** 0.5
    return [float(values.mean() - margin), float(values.mean() + margin)]
