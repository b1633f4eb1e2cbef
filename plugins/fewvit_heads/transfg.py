"""TransFG."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from fewvit import Episode, FewvitError, Head, Reading, Shape, Tokens

PARTS_VOTE = 0.5  # Of the class token's, which is right more often.


class TransFG(Head):
    """A fine-grained classifier that reads the most attended patches, its parts.

    He et al., TransFG: A Transformer Architecture for Fine-grained Recognition (2022). Overlapping
    patches are the `stride` setting, and `last_block=random` is the authors' start for that block.

    parts: select patches. Without, the classifier reads only the class token.
    rule: under `paper`, the last block sees only the parts, which a short run does not recover
        from. Under `beside`, it sees every patch. The parts are chosen by attention with its
        residual, and their mean gets a classifier of its own, beside the class token's.
    keep: how many patches each attention head selects. The paper keeps one.
    contrastive: add the contrastive loss to the cross-entropy.
    margin: the cosine below which two classes cost nothing.
    smoothing: label smoothing.
    """

    suggests = {
        "sampling": "pairs",
        "split": "images",
        "views": 0,
        "val_share": 0.1,
        "train_blocks": 4,
    }
    formerly = {"rule": "paper"}

    def __init__(
        self,
        parts: bool = True,
        contrastive: bool = True,
        margin: float = 0.4,
        smoothing: float = 0.0,
        keep: int = 1,
        rule: Literal["beside", "paper"] = "beside",
    ) -> None:
        super().__init__()
        if not 0 <= smoothing < 1:
            raise ValueError("smoothing must be at least 0 and below 1")
        if keep < 1:
            raise ValueError("keep must be above 0")
        self.parts, self.beside, self.keep = parts, parts and rule == "beside", keep
        self.contrastive, self.margin, self.smoothing = contrastive, margin, smoothing

    def setup(self, labels: Sequence[str], shape: Shape) -> None:
        self.numbers = {label: number for number, label in enumerate(labels)}
        self.weight = nn.Parameter(torch.zeros(len(labels), shape.width))
        self.bias = nn.Parameter(torch.zeros(len(labels)))
        if self.beside:
            self.part_weight = nn.Parameter(torch.zeros(len(labels), shape.width))

    def embed(self, tokens: Tokens) -> Tensor:
        if not self.beside:
            return tokens.last_block(self.chosen(tokens)) if self.parts else tokens.cls
        token = tokens.cls
        with torch.no_grad():  # Training the backbone on the parts too costs accuracy.
            rows = self.chosen(tokens)[..., None].expand(-1, -1, token.shape[1])
            parts = tokens.patches.gather(1, rows).mean(1)
        return torch.cat([token, parts], dim=1)

    def chosen(self, tokens: Tokens) -> Tensor:
        """Return patch numbers: (images, heads x keep)."""
        weights = rollout(tokens, residual=self.beside)
        return weights.topk(min(self.keep, math.prod(tokens.grid))).indices.flatten(1)

    def votes(self, embeddings: Tensor) -> list[Tensor]:
        """Return the class token's logits, and then those of any parts beside it."""
        width = self.weight.shape[1]
        token = nn.functional.linear(embeddings[:, :width], self.weight, self.bias)
        return [token, embeddings[:, width:] @ self.part_weight.T] if self.beside else [token]

    def decode(self, embeddings: Tensor) -> Reading:
        token, *parts = self.votes(embeddings)
        return Reading((token + PARTS_VOTE * sum(parts))[:, None], list(self.numbers))

    def loss(self, episode: Episode) -> Tensor:
        if not -1 <= self.margin <= 1:
            raise FewvitError(f"Option margin is a cosine, from -1 to 1, not {self.margin}.")
        numbers = torch.tensor([self.numbers[name] for name in episode.classes])
        targets = numbers.to(episode.query.device, non_blocking=True)[episode.query_labels]
        entropy = nn.CrossEntropyLoss(label_smoothing=self.smoothing)
        loss = torch.stack([entropy(each, targets) for each in self.votes(episode.query)]).sum()
        if self.contrastive:
            tokens = episode.query[:, : self.weight.shape[1]]
            loss = loss + contrastive_loss(tokens, targets, self.margin)
        return loss

    def regions(self, tokens: Tokens) -> dict[str, Tensor]:
        if not self.parts:
            return {}
        boxes = nn.functional.one_hot(self.chosen(tokens), math.prod(tokens.grid)).any(1)
        return {"Chosen patches": boxes.unflatten(1, tokens.grid)}


def rollout(tokens: Tokens, residual: bool = False) -> Tensor:
    """Return the class token's row of A(L-1) ... A(1), for each head: (images, heads, patches).

    Carrying one row back costs a vector-matrix product a block, not a matrix-matrix one. The bare
    product forgets which row it began with. With the `residual`, each A is (A + I) / 2, as in Abnar
    and Zuidema, Quantifying Attention Flow in Transformers (2020). The last is left bare.
    """
    row = tokens.attention(max(tokens.depth - 2, 0))[:, :, :1]
    if not tokens.prefix:
        raise FewvitError(
            "transfg chooses parts by the class token's attention, and this backbone has no class "
            "token. Give -o parts=false, or a --backbone such as facebook/dinov2-small."
        )
    for block in reversed(range(tokens.depth - 2)):
        earlier = row @ tokens.attention(block)
        row = (earlier + row) / 2 if residual else earlier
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
