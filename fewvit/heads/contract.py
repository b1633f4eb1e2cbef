"""The head contract: what a method may override, and what it is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from fewvit.heads.memory import InvalidMemoryError, Memory, class_count, require_sound

if TYPE_CHECKING:
    from fewvit.backbone.tokens import Tokens


@dataclass(frozen=True)
class Shape:
    """What the backbone gives: the width of a token, and the patch grid as (rows, columns)."""

    width: int
    grid: tuple[int, int]


@dataclass(frozen=True)
class Episode:
    """One training step's embeddings. Labels index `classes`. A plain batch has no support."""

    support: Tensor  # (support images, width)
    support_labels: Tensor  # (support images,)
    query: Tensor  # (query images, width)
    query_labels: Tensor  # (query images,)
    classes: tuple[str, ...]

    @property
    def query_names(self) -> list[str]:
        """The label of each query, as the user wrote it."""
        return [self.classes[label] for label in self.query_labels.tolist()]


@dataclass(frozen=True)
class Reading:
    """One softmax a position over `symbols`. A label is its positions' symbols, joined.

    A classifier has one position, whose symbols are class names. "" stands for no character.
    """

    logits: Tensor  # (images, positions, symbols)
    symbols: Sequence[str]


def class_means(embeddings: Tensor, labels: Tensor) -> Tensor:
    """Average by class: (images, width) -> (classes, width)."""
    sums = embeddings.new_zeros(class_count(labels), embeddings.shape[1])
    counts = labels.new_zeros(len(sums)).index_add(0, labels, torch.ones_like(labels))
    return sums.index_add_(0, labels, embeddings).div_(counts[:, None])


class Head(nn.Module):
    """A few-shot method. Override only what differs from nearest-class-mean.

    The keyword arguments of `__init__` are the head's options, and the docstring's first line is
    its summary. `suggests` holds the settings that it wants unless the user says otherwise.
    """

    suggests: ClassVar[Mapping[str, Any]] = {}

    def __init__(self) -> None:
        super().__init__()

    def setup(self, labels: Sequence[str], shape: Shape) -> None:
        """Make the layers that depend on the sorted training labels (none if untrained)."""

    def embed(self, tokens: Tokens) -> Tensor:
        """Return one vector an image: (images, width)."""
        return tokens.cls

    def fit(self, embeddings: Tensor, labels: Tensor) -> Memory:
        """Learn from a support set. Labels run from 0, and every class has an image."""
        return Memory(class_means(embeddings, labels))

    def loss(self, episode: Episode) -> Tensor:
        """Return the scalar that training minimises."""
        memory = self.fit(episode.support, episode.support_labels)
        return nn.functional.cross_entropy(memory.logits(episode.query), episode.query_labels)

    def decode(self, embeddings: Tensor) -> Reading | None:
        """Name images without a support set, if this head can."""
        return None

    def metrics(self, predicted: Sequence[str], actual: Sequence[str]) -> dict[str, Any]:
        """Return extra figures for `fewvit evaluate`, as JSON values."""
        return {}

    def regions(self, tokens: Tokens) -> dict[str, Tensor]:
        """Return titled (images, rows, columns) maps for `fewvit explain`. Booleans draw boxes."""
        return {}


def fit_soundly(head: Head, embeddings: Tensor, labels: Tensor) -> Memory:
    """Return the head's memory as NumPy arrays, or say what is wrong with it."""
    try:
        fitted = head.fit(embeddings, labels)
        if not isinstance(fitted, Memory):
            raise InvalidMemoryError(f"`fit` must return a Memory, not {type(fitted).__name__}.")
        memory = fitted.numpy()
        require_sound(memory, class_count(labels), embeddings.shape[1])
    except InvalidMemoryError as error:
        raise InvalidMemoryError(
            f"The head {type(head).__name__} cannot answer. {error} Check its options, or try "
            "`fewvit heads check`."
        ) from None
    return memory
