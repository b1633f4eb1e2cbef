"""Matching networks."""

import math

import torch
from torch import Tensor, nn

from fewvit import Head, Memory


class Matching(Head):
    """Softmax attention over cosine similarity to every support image, summed by class.

    Vinyals et al., Matching Networks for One Shot Learning (2016), without the context LSTMs.

    scale: where the learned multiplier of the cosines starts.
    """

    def __init__(self, scale: float = 20.0) -> None:
        super().__init__()
        if scale <= 0:
            raise ValueError("scale must be above 0")
        self.log_scale = nn.Parameter(torch.tensor(math.log(scale)))

    def fit(self, embeddings: Tensor, labels: Tensor) -> Memory:
        return Memory(embeddings, classes=labels, metric="cosine", scale=self.log_scale.exp())
