"""What a head sees of an image."""

from abc import ABC, abstractmethod

from torch import Tensor

from fewvit.errors import FewvitError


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
