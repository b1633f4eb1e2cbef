"""TransFG."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fewvit import Episode, FewvitError, Head, Reading, Shape, Tokens


class TransFG(Head):
    """A fine-grained classifier whose last block sees only the most attended patches.

    He et al., TransFG: A Transformer Architecture for Fine-grained Recognition (2022). Overlapping
    patches are the `stride` setting, and `last_block=random` is the authors' start for that block.

    parts: select patches for the last block. On a short run that costs accuracy.
    contrastive: add the contrastive loss to the cross-entropy.
    margin: the cosine below which two classes cost nothing.
    smoothing: label smoothing.
    keep: how many patches each attention head selects. The paper keeps one.
    """

    suggests = {
        "sampling": "pairs",
        "split": "images",
        "views": 0,
        "val_share": 0.1,
        "train_blocks": 4,
    }

    def __init__(
        self,
        parts: bool = True,
        contrastive: bool = True,
        margin: float = 0.4,
        smoothing: float = 0.0,
        keep: int = 1,
    ) -> None:
        super().__init__()
        if not 0 <= smoothing < 1:
            raise ValueError("smoothing must be at least 0 and below 1")
        if keep < 1:
            raise ValueError("keep must be above 0")
        self.parts, self.contrastive, self.keep = parts, contrastive, keep
        self.margin, self.smoothing = margin, smoothing

    def setup(self, labels: Sequence[str], shape: Shape) -> None:
        self.numbers = {label: number for number, label in enumerate(labels)}
        self.weight = nn.Parameter(torch.zeros(len(labels), shape.width))
        self.bias = nn.Parameter(torch.zeros(len(labels)))

    def embed(self, tokens: Tokens) -> Tensor:
        return tokens.last_block(self.chosen(tokens)) if self.parts else tokens.cls

    def chosen(self, tokens: Tokens) -> Tensor:
        """Return patch numbers: (images, heads x keep)."""
        return rollout(tokens).topk(min(self.keep, math.prod(tokens.grid))).indices.flatten(1)

    def decode(self, embeddings: Tensor) -> Reading:
        logits = nn.functional.linear(embeddings, self.weight, self.bias)
        return Reading(logits[:, None], list(self.numbers))

    def loss(self, episode: Episode) -> Tensor:
        if not -1 <= self.margin <= 1:
            raise FewvitError(f"Option margin is a cosine, from -1 to 1, not {self.margin}.")
        numbers = torch.tensor([self.numbers[name] for name in episode.classes])
        targets = numbers.to(episode.query.device, non_blocking=True)[episode.query_labels]
        logits = self.decode(episode.query).logits[:, 0]
        loss = nn.functional.cross_entropy(logits, targets, label_smoothing=self.smoothing)
        if self.contrastive:
            loss = loss + contrastive_loss(episode.query, targets, self.margin)
        return loss

    def regions(self, tokens: Tokens) -> dict[str, Tensor]:
        if not self.parts:
            return {}
        boxes = nn.functional.one_hot(self.chosen(tokens), math.prod(tokens.grid)).any(1)
        return {"Chosen patches": boxes.unflatten(1, tokens.grid)}


def rollout(tokens: Tokens) -> Tensor:
    """Return the class token's row of A(L-1) ... A(1), for each head: (images, heads, patches).

    Carrying one row back costs a vector-matrix product a block, not a matrix-matrix one.
    """
    row = tokens.attention(max(tokens.depth - 2, 0))[:, :, :1]
    if not tokens.prefix:
        raise FewvitError(
            "transfg chooses parts by the class token's attention, and this backbone has no class "
            "token. Give -o parts=false, or a --backbone such as facebook/dinov2-small."
        )
    for block in reversed(range(tokens.depth - 2)):
        row = row @ tokens.attention(block)
    return row[:, :, 0, tokens.prefix :]


def contrastive_loss(embeddings: Tensor, labels: Tensor, margin: float) -> Tensor:
    """Sum 1 - cos over same-label pairs and max(cos - margin, 0) over others, over B squared."""
    from pytorch_metric_learning import distances, losses, reducers

    criterion = losses.ContrastiveLoss(
        pos_margin=1,
        neg_margin=margin,
        distance=distances.CosineSimilarity(),
        reducer=reducers.SumReducer(),
    )
    return criterion(embeddings, labels) / len(labels) ** 2
