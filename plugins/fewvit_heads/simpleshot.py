"""SimpleShot."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fewvit import Head, Memory, class_means


class SimpleShot(Head):
    """Cosine to class means, around the mean of the base classes.

    Wang et al., SimpleShot: Revisiting Nearest-Neighbor Classification for Few-Shot Learning
    (2019). The mean comes from training or from `--base`. Without either, nothing is subtracted.

    scale: the multiplier of the cosines.
    """

    centre: Tensor

    def __init__(self, scale: float = 20.0) -> None:
        super().__init__()
        if scale <= 0:
            raise ValueError("scale must be above 0")
        self.scale = scale
        self.register_buffer("centre", torch.zeros(()))

    def prepare(self, embeddings: Tensor, labels: Tensor) -> None:
        self.centre = embeddings.mean(0)

    def fit(self, embeddings: Tensor, labels: Tensor) -> Memory:
        prototypes = class_means(normalize(embeddings - self.centre), labels)
        return Memory(prototypes, metric="cosine", scale=self.scale, offset=-self.centre)
