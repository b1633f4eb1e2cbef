"""A head for the ablation in transfg.py."""

from torch import Tensor

import fewvit
from fewvit_heads.transfg import TransFG


class Warming(TransFG):
    """It selects parts only in the second half of training. Its runs cannot be resumed."""

    progress = 0.0

    def embed(self, tokens: fewvit.Tokens) -> Tensor:
        return tokens.cls if self.training and self.progress < 0.5 else super().embed(tokens)

    def loss(self, episode: fewvit.Episode) -> Tensor:
        self.progress = episode.progress
        return super().loss(episode)
