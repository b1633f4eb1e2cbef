"""Few-shot embedding adaptation with a transformer."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fewvit import Episode, Head, Memory, Shape, class_means


class FEAT(Head):
    """Class means that attend to each other before they are compared. It needs training.

    Ye et al., Few-Shot Learning via Embedding Adaptation with Set-to-Set Functions (2020), with
    the cosine. The attention's output starts at zero, so training starts from plain class means.

    balance: the weight of a second loss, which adapts each class's photos among themselves and
        asks that they stay closest to their own mean.
    dropout: of the attention's output, in training.
    """

    def __init__(self, balance: float = 0.1, dropout: float = 0.5) -> None:
        super().__init__()
        if balance < 0 or not 0 <= dropout < 1:
            raise ValueError("balance and dropout must be at least 0, and dropout below 1")
        self.balance, self.dropout = balance, nn.Dropout(dropout)
        self.log_scale = nn.Parameter(torch.tensor(math.log(20)))

    def setup(self, labels: Sequence[str], shape: Shape) -> None:
        self.project = nn.Linear(shape.width, 3 * shape.width, bias=False)
        self.output, self.norm = nn.Linear(shape.width, shape.width), nn.LayerNorm(shape.width)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def adapted(self, vectors: Tensor, apart: Tensor | None = None) -> Tensor:
        """Let each vector attend to the others, but for the pairs that are marked `apart`."""
        query, key, value = self.project(vectors).chunk(3, dim=1)
        affinity = query @ key.T / vectors.shape[1] ** 0.5
        if apart is not None:
            affinity = affinity.masked_fill(apart, -torch.inf)
        return self.norm(vectors + self.dropout(self.output(affinity.softmax(1) @ value)))

    def fit(self, embeddings: Tensor, labels: Tensor) -> Memory:
        return self.memory(self.adapted(class_means(embeddings, labels)))

    def memory(self, prototypes: Tensor) -> Memory:
        return Memory(prototypes, metric="cosine", scale=self.log_scale.exp())

    def loss(self, episode: Episode) -> dict[str, Tensor]:
        logits = self.fit(episode.support, episode.support_labels).logits(episode.query)
        labels = torch.cat([episode.support_labels, episode.query_labels])
        photos = self.adapted(
            torch.cat([episode.support, episode.query]), labels[:, None] != labels
        )
        own = self.memory(class_means(photos, labels)).logits(photos)
        return {
            "queries": cross_entropy(logits, episode.query_labels),
            "contrastive": self.balance * cross_entropy(own, labels),
        }
