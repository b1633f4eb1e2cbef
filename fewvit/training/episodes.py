"""Scoring a head on sampled episodes, many at once."""

import copy
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout

import numpy as np
import torch
from torch import Tensor, nn

from fewvit.arrays import in_blocks
from fewvit.heads import calls
from fewvit.heads.contract import Head
from fewvit.heads.fitter import Fitter
from fewvit.heads.support import Support
from fewvit_episodes import Draw, EpisodeSampler
from fewvit_episodes.sampler import positions

VALUES_AT_ONCE = 2**20  # A few megabytes of embeddings, which stay in a CPU's cache.


def draw_episodes(sampler: EpisodeSampler, count: int, seed: int = 0) -> list[Draw]:
    rng = np.random.default_rng(seed)
    return [shuffled(sampler[episode], rng) for episode in range(count)]


def shuffled(draw: Draw, rng: np.random.Generator) -> Draw:
    """A sampler sorts its queries by class, so their position would give their label away."""
    order = rng.permutation(len(draw.query))
    return draw._replace(query=draw.query[order], query_labels=draw.query_labels[order])


@torch.no_grad()
def right_answers(
    head: Head, embeddings: Tensor, draws: Sequence[Draw], seed: int = 0
) -> list[np.ndarray]:
    """Mark the queries of each episode that the head names rightly. It gets copies of all."""
    first, right = draws[0], dict[int, np.ndarray]()
    vectorised: Head | None = _copy_of(head)
    with calls.seeded(seed):
        labels = torch.tensor(first.support_labels, device=embeddings.device)
        calls.fit_soundly(head, embeddings[first.support], labels)
        for numbers in _of_one_shape(draws, embeddings.shape[1]):
            alike = [draws[number] for number in numbers]
            logits = _all_at_once(vectorised, embeddings, alike) if vectorised else None
            if logits is None:
                vectorised, logits = None, _one_by_one(head, embeddings, alike)
            named = calls.require_finite(head, logits).cpu().numpy().argmax(-1)
            truths = np.stack([draw.query_labels for draw in alike])
            right.update(zip(numbers, named == truths, strict=True))
    return [right[number] for number in range(len(draws))]


def right_with_names(
    fitter: Fitter, vectors: np.ndarray, draws: Sequence[Draw], names: Mapping[str, np.ndarray]
) -> list[np.ndarray]:
    """As `right_answers`, for an index with `--names`. A draw may have no support."""
    right = []
    for draw in draws:
        words = np.stack([names[label] for label in draw.classes])
        words = np.pad(words, ((0, 0), (0, vectors.shape[1] - words.shape[1])))
        _, gallery = fitter.gallery(
            Support(vectors[draw.support], draw.support_labels, [], names=words)
        )
        named = [each.logits.argmax(1) for each in gallery.rankings(vectors[draw.query], True)]
        right.append(np.concatenate(named) == draw.query_labels)
    return right


@torch.no_grad()
def sees_other_queries(head: Head, embeddings: Tensor, draw: Draw) -> bool:
    """Whether a query's probabilities change when it is scored alone."""

    def last_of(queries: np.ndarray) -> Tensor:
        with calls.seeded(0):
            return _logits(head, embeddings[draw.support], embeddings[queries], draw)[-1].softmax(0)

    return not torch.allclose(last_of(draw.query), last_of(draw.query[-1:]), atol=0.01)


def _of_one_shape(draws: Sequence[Draw], width: int) -> Iterator[list[int]]:
    """Yield the numbers of some episodes whose supports have the same labels."""
    shapes = positions((len(d.classes), len(d.support), len(d.query)) for d in draws)
    for (_, support, queries), numbers in shapes.items():
        yield from in_blocks(numbers, max(1, VALUES_AT_ONCE // (width * (support + queries))))


def _copy_of(head: Head) -> Head | None:
    """A failed vmap can leave its own tensors in a head, so it is tried on a copy."""
    try:
        return copy.deepcopy(head)
    except (RuntimeError, TypeError):  # It holds a tensor from a training step, or a handle.
        return None


def _all_at_once(head: Head, embeddings: Tensor, draws: list[Draw]) -> Tensor | None:
    """Return None if the head does not suit vmap. A real fault recurs one by one.

    vmap refuses branches on values, randomness and autograd, and some libraries print as they
    fail. A head that prints should be heard for each episode.
    """
    printed = io.StringIO()
    try:
        with (
            redirect_stdout(printed),
            redirect_stderr(printed),
            warnings.catch_warnings(action="ignore"),
        ):
            each = torch.vmap(lambda support, query: _logits(head, support, query, draws[0]))
            logits = each(*_stacked(embeddings, draws))
    except Exception:
        return None
    return None if printed.getvalue() else logits


def _one_by_one(head: Head, embeddings: Tensor, draws: list[Draw]) -> Tensor:
    sides = zip(*_stacked(embeddings, draws), strict=True)
    return torch.stack([_logits(head, s.clone(), q.clone(), draws[0]) for s, q in sides])


def _stacked(embeddings: Tensor, draws: list[Draw]) -> list[Tensor]:
    """Return the supports and the queries, each as (episodes, images, width)."""
    sides = np.stack([d.support for d in draws]), np.stack([d.query for d in draws])
    numbers = (torch.from_numpy(side).to(embeddings.device) for side in sides)
    return [nn.functional.embedding(side, embeddings) for side in numbers]


def _logits(head: Head, support: Tensor, query: Tensor, shape: Draw) -> Tensor:
    labels = torch.tensor(shape.support_labels, device=support.device)
    return calls.score(head, calls.fit(head, support, labels), query, len(shape.classes))
