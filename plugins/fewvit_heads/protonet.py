"""Prototypical networks."""

import math

import torch
from torch import Tensor, nn

from fewvit import Head, Memory, Tokens, class_means


class ProtoNet(Head):
    """Nearest class mean, by squared Euclidean distance.

    Snell, Swersky and Zemel, Prototypical Networks for Few-shot Learning (2017).

    scale: a fixed multiplier of the distances; 1 gives the paper's logits. By default it is
        learned, relative to the embeddings' size, so that one start suits every backbone.
    patches: compare all the patch tokens, place by place, and not the class token. It suits
        small, centred images such as characters.
    """

    def __init__(self, scale: float | None = None, patches: bool = False) -> None:
        super().__init__()
        self.scale, self.patches = scale, patches
        self.log_scale = nn.Parameter(torch.tensor(math.log(20)))

    def embed(self, tokens: Tokens) -> Tensor:
        return tokens.patches.flatten(1) if self.patches else tokens.cls

    def fit(self, embeddings: Tensor, labels: Tensor) -> Memory:
        prototypes = class_means(embeddings, labels)
        if self.scale is not None:
            return Memory(prototypes, scale=self.scale)
        size = prototypes.square().sum() / len(prototypes) + 1e-12
        return Memory(prototypes, scale=self.log_scale.exp() / size)
