"""Ridge regression."""

import math

import torch
from torch import Tensor, nn

from fewvit import Head, Memory


class Ridge(Head):
    """Regularised least squares onto targets of -1 and 1, in closed form.

    The few-shot evaluation of Dosovitskiy et al., An Image is Worth 16x16 Words (2021). The
    solution is differentiable, so it meta-trains as in Bertinetto et al. (2019).

    alpha: the L2 penalty, for embeddings of unit length. The intercept is not penalised.
    """

    def __init__(self, alpha: float = 0.1) -> None:
        super().__init__()
        if alpha <= 0:
            raise ValueError("alpha must be above 0")
        self.alpha = alpha
        self.log_scale = nn.Parameter(torch.tensor(math.log(8)))

    def fit(self, embeddings: Tensor, labels: Tensor) -> Memory:
        features = nn.functional.normalize(embeddings)
        targets = nn.functional.one_hot(labels).to(features) * 2 - 1
        x, y = features - features.mean(0), targets - targets.mean(0)
        penalty = self.alpha * torch.eye(min(x.shape)).to(x)
        if len(x) < x.shape[1]:  # The same solution, from the smaller system.
            weights = x.T @ torch.linalg.solve(x @ x.T + penalty, y)
        else:
            weights = torch.linalg.solve(x.T @ x + penalty, x.T @ y)
        intercept = targets.mean(0) - features.mean(0) @ weights
        scale = self.log_scale.exp()
        return Memory(weights.T, metric="dot", scale=scale, bias=scale * intercept, normalize=True)
