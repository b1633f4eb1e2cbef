"""A memory, and the one rule that scores queries against it.

The same code runs on torch tensors, for training, and on NumPy arrays, for the index.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from operator import matmul
from typing import Any, Literal, Self, TypeVar

import numpy as np

from fewvit.arrays import Array, all_finite, unit
from fewvit.errors import FewvitError

SCALES = (1e-20, 1e20)  # Beyond these, float32 logits vanish or overflow.
ARRAYS = ("references", "classes", "bias", "weight", "offset")
EXTRA = "extra."  # Before an extra array's name, where it stands among the others.

# What answers from a memory: its own rule, or the head's `score`. That runs as a graph, in torch,
# or only for photos that are given together.
Scoring = Literal["memory", "graph", "torch", "together"]
SomeMemory = TypeVar("SomeMemory", bound="Memory")


class InvalidMemoryError(FewvitError, ValueError):
    """A head made a memory that cannot give right answers."""


@dataclass(frozen=True)
class Memory:
    """All that a head learned from a support set, as plain arrays.

    A query is L2-normalised (if `normalize`), then mapped to `query @ weight + offset` (if given).
    A class's logit is the logsumexp, over its references, of `scale * similarity + bias`.
    A head with a `score` of its own may read any of these, and its named arrays in `extra`.
    """

    references: Array  # (references, width)
    classes: Array | None = None  # (references,), or None for one reference a class, in order
    metric: Literal["euclidean", "cosine", "dot"] = "euclidean"
    scale: Array | float = 1.0
    bias: Array | None = None  # (references,)
    normalize: bool = False
    weight: Array | None = None  # (embedding width, width)
    offset: Array | None = None  # (width,)
    extra: Mapping[str, Array] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Only what needs no tensor's values, which a GPU would stall for. See `require_sound`.
        if self.metric not in ("euclidean", "cosine", "dot"):
            raise InvalidMemoryError(
                f"A memory's metric must be euclidean, cosine or dot, not {self.metric!r}."
            )
        if isinstance(self.scale, Real) and not SCALES[0] <= float(self.scale) <= SCALES[1]:
            raise InvalidMemoryError(
                f"The scale must be above 0 (from {SCALES[0]} to {SCALES[1]}), not {self.scale}."
            )
        if not isinstance(self.extra, Mapping):
            raise InvalidMemoryError("A memory's extra must map names to tensors.")
        for name, values in self.extra.items():
            is_array = hasattr(values, "shape") or isinstance(values, Real)
            if not (isinstance(name, str) and is_array):
                raise InvalidMemoryError(
                    f"A memory's extra must map names to tensors, not {name!r} to a "
                    f"{type(values).__name__}."
                )
        _require_shapes(self)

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
        copy = converted(self, _to_numpy)
        if np.size(copy.scale) != 1:
            raise InvalidMemoryError("A memory's scale must be one number.")
        return replace(copy, scale=float(np.squeeze(copy.scale)))


def arrays_of(memory: Memory) -> dict[str, Array]:
    """Return a memory's arrays by name, the extra ones too."""
    own = {name: getattr(memory, name) for name in ARRAYS if getattr(memory, name) is not None}
    return own | {EXTRA + name: values for name, values in memory.extra.items()}


def with_arrays(memory: SomeMemory, arrays: Mapping[str, Array]) -> SomeMemory:
    """Undo `arrays_of`. Only the metric, the scale and `normalize` stay."""
    extra = {k.removeprefix(EXTRA): v for k, v in arrays.items() if k.startswith(EXTRA)}
    own: dict[str, Any] = {name: arrays.get(name) for name in ARRAYS}
    return replace(memory, **own, extra=extra)


def converted(memory: SomeMemory, convert: Callable[[Array], Array]) -> SomeMemory:
    arrays = {name: convert(values) for name, values in arrays_of(memory).items()}
    return replace(with_arrays(memory, arrays), scale=convert(memory.scale))


def width_taken(memory: Memory) -> int:
    """Return the width of the embeddings that the memory's own rule scores."""
    return memory.references.shape[1] if memory.weight is None else len(memory.weight)


def require_sound(memory: Memory, classes: int, width: int | None) -> None:
    """Check that a NumPy memory scores each of so many classes, for embeddings of a given width."""
    for name, values in arrays_of(memory).items():
        may_be_mask = name.startswith(EXTRA)
        if np.size(values) and (np.isnan(values).any() if may_be_mask else not all_finite(values)):
            raise InvalidMemoryError(f"The memory holds NaN or infinity in its {name}.")
    owners = np.arange(len(memory.references)) if memory.classes is None else memory.classes
    if owners.dtype.kind not in "iu" or not np.array_equal(np.unique(owners), np.arange(classes)):
        raise InvalidMemoryError(
            f"The memory must have a reference for each of the classes 0 to {classes - 1}, and "
            "for no other."
        )
    if width not in (None, takes := width_taken(memory)):
        raise InvalidMemoryError(f"The memory takes embeddings of width {takes}, not {width}.")


def _to_numpy(values: Array) -> np.ndarray:
    if not hasattr(values, "detach"):
        return np.asarray(values)
    return (values.float() if values.is_floating_point() else values).detach().cpu().numpy()


def _require_shapes(memory: Memory) -> None:
    shape = tuple(np.shape(memory.references))
    if len(shape) != 2:
        raise InvalidMemoryError(f"A memory's references must be (count, width), not {shape}.")
    count, width = shape
    allowed: dict[str, list[tuple[int, ...]]] = {  # A bias or an offset may also broadcast.
        "classes": [(count,)],
        "bias": [(count,), (1, count), (1,), ()],
        "offset": [(width,), (1, width), (1,), ()],
    }
    if memory.weight is not None:
        allowed["weight"] = [(len(memory.weight), width)]
    for name, shapes in allowed.items():
        if (values := getattr(memory, name)) is not None and np.shape(values) not in shapes:
            raise InvalidMemoryError(
                f"With references of shape {shape}, a memory's {name} must be {shapes[0]}, not "
                f"{tuple(np.shape(values))}."
            )


def class_count(labels: Array) -> int:
    """Training notes the count on its labels, since asking a GPU for it would stall it."""
    return getattr(labels, "class_count", 0) or int(labels.max()) + 1


def class_means(embeddings: Array, labels: Array) -> Array:
    """Average by class: (images, width) -> (classes, width)."""
    if isinstance(embeddings, np.ndarray):
        counts, ordered = np.bincount(labels), embeddings[np.argsort(labels, kind="stable")]
        sums = np.add.reduceat(ordered, counts.cumsum() - counts)
        return sums / counts[:, None].astype(sums.dtype)
    sums = embeddings.new_zeros(class_count(labels), embeddings.shape[1])
    counts = labels.new_zeros(len(sums)).index_add(0, labels, labels.new_ones(len(labels)))
    return sums.index_add_(0, labels, embeddings).div_(counts[:, None])


def project(memory: Memory, embeddings: Array, product: Callable[..., Array] = matmul) -> Array:
    """Map embeddings into the space of the memory's references."""
    if memory.normalize:
        embeddings = unit(embeddings)
    if memory.weight is not None:
        embeddings = product(embeddings, memory.weight)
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
    scores, classes = scores[..., order], classes[order]
    starts = np.flatnonzero(np.diff(classes, prepend=-1))
    peak = np.maximum.reduceat(scores, starts, axis=-1)
    return peak + np.log(np.add.reduceat(np.exp(scores - peak[..., classes]), starts, axis=-1))


def _pool_torch(scores: Array, classes: Array) -> Array:
    blank = scores.new_zeros(len(scores), class_count(classes))
    index = classes.expand_as(scores)
    peak = (blank - np.inf).scatter_reduce(1, index, scores.detach(), "amax")
    peak = peak.view(blank.shape)  # The ONNX exporter loses its shape.
    return peak + blank.scatter_add(1, index, (scores - peak[:, classes]).exp()).log()
