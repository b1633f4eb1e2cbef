"""Relation networks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fewvit import Head, Memory, Shape, class_means


class Relation(Head):
    """A small network that learns to compare a query with each class mean. It needs training.

    Sung et al., Learning to Compare: Relation Network for Few-Shot Learning (2018). The paper's
    network convolves two feature maps. This one takes two vectors and their product, and trains by
    cross-entropy, not squared error.

    hidden: the width of the network's one hidden layer.
    shortcut: add the network's score to a cosine, so that it need only learn a correction.
        Without it, a few hundred photos are too few to learn from.
    """

    def __init__(self, hidden: int = 64, shortcut: bool = True) -> None:
        super().__init__()
        if hidden < 1:
            raise ValueError("hidden must be above 0")
        self.hidden, self.shortcut = hidden, shortcut
        self.log_scale = nn.Parameter(torch.tensor(math.log(20)))

    def setup(self, labels: Sequence[str], shape: Shape) -> None:
        self.of_class, self.of_query, self.of_product = (
            nn.Linear(shape.width, self.hidden) for _ in range(3)
        )
        self.output = nn.Linear(self.hidden, 1, bias=False)
        nn.init.zeros_(self.output.weight)

    def fit(self, embeddings: Tensor, labels: Tensor) -> Memory:
        prototypes = class_means(normalize(embeddings), labels)
        return Memory(prototypes, metric="cosine", scale=self.log_scale.exp())

    def score(self, memory: Memory, queries: Tensor) -> Tensor:
        size = self.of_query.in_features**0.5  # It brings each value to about 1.
        query, prototypes = size * normalize(queries), size * normalize(memory.references)
        # One layer over the joined vectors, in parts, so that no pair is ever joined.
        hidden = self.of_query(query)[:, None] + self.of_class(prototypes)
        hidden = hidden + self.of_product(query[:, None] * prototypes)
        relations = self.output(hidden.relu())[..., 0]
        return relations + memory.logits(queries) if self.shortcut else relations
