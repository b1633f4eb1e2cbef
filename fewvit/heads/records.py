"""What a head is given, and what it returns beside a memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Shape:
    """What the backbone gives: the width of a token, and the patch grid as (rows, columns)."""

    width: int
    grid: tuple[int, int]


@dataclass(frozen=True)
class Episode:
    """One training step's embeddings. Labels index `classes`. A plain batch has no support.

    The queries come in no order.
    """

    support: Tensor  # (support images, width)
    support_labels: Tensor  # (support images,)
    query: Tensor  # (query images, width)
    query_labels: Tensor  # (query images,)
    classes: tuple[str, ...]
    progress: float = 0.0  # The share of the training budget that is spent.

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
