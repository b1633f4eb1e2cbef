"""Logistic regression."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from fewvit import Head, Memory


class Logistic(Head):
    """Multinomial logistic regression on embeddings of unit length.

    Tian et al., Rethinking Few-Shot Image Classification (2020). Every class weighs the same,
    however many photos it has. Training reaches the backbone through the queries alone.

    alpha: the L2 penalty, which is 1 / C in scikit-learn. The intercept is not penalised.
    steps: the most steps that L-BFGS takes.
    """

    def __init__(self, alpha: float = 0.03, steps: int = 100) -> None:
        super().__init__()
        if alpha <= 0 or steps < 1:
            raise ValueError("alpha and steps must be above 0")
        self.alpha, self.steps = alpha, steps

    def fit(self, embeddings: Tensor, labels: Tensor) -> Memory:
        features = normalize(embeddings.detach())
        centre = features.mean(0)  # It changes only the intercept, and speeds the solver up.
        # In single precision the solver stops early, at a point that depends on the photos' order.
        solved = self.solve((features - centre).cpu().double(), labels.cpu())
        weights, bias = (part.detach().to(features) for part in solved)
        return Memory(weights, metric="dot", bias=bias - weights @ centre, normalize=True)

    @torch.enable_grad()
    def solve(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        counts = labels.bincount().to(features)
        weights = features.new_zeros(len(counts), features.shape[1], requires_grad=True)
        bias = features.new_zeros(len(counts), requires_grad=True)
        solver = torch.optim.LBFGS(
            [weights, bias], max_iter=self.steps, history_size=10, line_search_fn="strong_wolfe"
        )

        def objective() -> Tensor:
            solver.zero_grad()
            loss = cross_entropy(features @ weights.T + bias, labels, weight=1 / counts)
            loss = loss + self.alpha * weights.square().sum() / (2 * len(labels))
            loss.backward()
            return loss

        solver.step(objective)
        return weights, bias
