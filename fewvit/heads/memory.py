"""A memory, and the one rule that scores queries against it.

The same code runs on torch tensors, for training, and on NumPy arrays, for the index.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from fewvit.system.arrays import Array, unit


@dataclass(frozen=True)
class Memory:
    """All that a head learned from a support set, as plain arrays.

    A query is L2-normalised (if `normalize`), then mapped to `query @ weight + offset` (if given).
    A class's logit is the logsumexp, over its references, of `scale * similarity + bias`.
    """

    references: Array  # (references, width)
    classes: Array | None = None  # (references,), or None for one reference a class, in order
    metric: Literal["euclidean", "cosine", "dot"] = "euclidean"
    scale: Array | float = 1.0
    bias: Array | None = None  # (references,)
    normalize: bool = False
    weight: Array | None = None  # (embedding width, width)
    offset: Array | None = None  # (width,)

    def __post_init__(self) -> None:
        if self.metric not in ("euclidean", "cosine", "dot"):
            raise ValueError(f"metric must be euclidean, cosine or dot, not {self.metric!r}")

    def logits(self, queries: Array) -> Array:
        """Score embeddings: (queries, embedding width) -> (queries, classes)."""
        scores = self.scale * similarity(project(self, queries), self.references, self.metric)
        if self.bias is not None:
            scores = scores + self.bias
        if self.classes is None:
            return scores
        pool = _pool_numpy if isinstance(scores, np.ndarray) else _pool_torch
        return pool(scores, self.classes)

    def numpy(self) -> Self:
        """Return a copy that needs no torch."""
        arrays: dict[str, Any] = {
            name: (value if name == "classes" else value.float()).detach().cpu().numpy()
            for name, value in vars(self).items()
            if hasattr(value, "detach")
        }
        copy = replace(self, **arrays)
        return replace(copy, scale=float(copy.scale))


def class_count(labels: Array) -> int:
    """Training notes the count on its labels, since asking a GPU for it would stall it."""
    return getattr(labels, "class_count", 0) or int(labels.max()) + 1


def project(memory: Memory, embeddings: Array) -> Array:
    """Map embeddings into the space of the memory's references."""
    if memory.normalize:
        embeddings = unit(embeddings)
    if memory.weight is not None:
        embeddings = embeddings @ memory.weight
    return embeddings if memory.offset is None else embeddings + memory.offset


def similarity(queries: Array, references: Array, metric: str) -> Array:
    """Return (queries, references) similarities. The Euclidean one is minus distance squared."""
    if metric == "cosine":
        return unit(queries) @ unit(references).T
    products = queries @ references.T
    if metric == "dot":
        return products
    return 2 * products - (queries * queries).sum(-1)[:, None] - (references * references).sum(-1)


def _pool_numpy(scores: np.ndarray, classes: np.ndarray) -> np.ndarray:
    order = np.argsort(classes, kind="stable")
    scores, classes = scores[:, order], classes[order]
    starts = np.flatnonzero(np.diff(classes, prepend=-1))
    peak = np.maximum.reduceat(scores, starts, axis=1)
    return peak + np.log(np.add.reduceat(np.exp(scores - peak[:, classes]), starts, axis=1))


def _pool_torch(scores: Array, classes: Array) -> Array:
    blank = scores.new_zeros(len(scores), class_count(classes))
    index = classes.expand_as(scores)
    peak = blank.scatter_reduce(1, index, scores.detach(), "amax", include_self=False)
    return peak + blank.scatter_add(1, index, (scores - peak[:, classes]).exp()).log()
