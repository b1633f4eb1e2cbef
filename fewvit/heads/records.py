"""What a head is given, and what it returns beside a memory."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fewvit.errors import FewvitError

if TYPE_CHECKING:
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


class Tokens(ABC):
    """The backbone's output for a batch. Only what a head reads is computed.

    `grid` is the patches' (rows, columns), `depth` the number of blocks, and `prefix` the number
    of class and register tokens that stand before the patches in an attention matrix.
    """

    grid: tuple[int, int]
    depth: int
    prefix: int

    @property
    @abstractmethod
    def cls(self) -> Tensor:
        """The class token, or the pooled output if there is none: (images, width)."""

    @property
    @abstractmethod
    def patches(self) -> Tensor:
        """The patch tokens, row by row: (images, rows x columns, width)."""

    def focus(self) -> Tensor | None:
        """How much `cls` attends to each patch, if it attends at all: (images, patches)."""
        return None

    def patches_before(self, block: int) -> Tensor:
        """The patch tokens as a block is given them: (images, rows x columns, width)."""
        raise needs_vit()

    def attention(self, block: int) -> Tensor:
        """A block's post-softmax attention, without gradients: (images, heads, tokens, tokens)."""
        raise needs_vit()

    def last_block(self, patches: Tensor) -> Tensor:
        """The class token when the last block sees only these (images, count) patch numbers."""
        raise needs_vit()


def needs_vit() -> FewvitError:
    return FewvitError(
        "This head looks inside the backbone's blocks, which needs a plain ViT. Choose another "
        "--backbone, such as facebook/dinov2-small, or turn that off in the head's options."
    )
