"""Transductive information maximisation."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from fewvit import Head, Memory, class_means

BETAS = (0.9, 0.999)  # Adam's.


class TIM(Head):
    """Class vectors tuned to make the queries' answers sure and varied (transductive).

    Boudiaf et al., Transductive Information Maximization for Few-Shot Learning (2020). Adam lowers
    the support's cross-entropy, plus the entropy of each query's answer, less the entropy of their
    mean answer. That last term expects as many queries of each class.

    alpha: above 1, the entropies are Tsallis's, which forgive uneven classes. It is the alpha-TIM
        of Veilleux et al., Realistic Evaluation of Transductive Few-Shot Learning (2021). Try 2.
    support_weight, sure_weight: the weights of the first two terms. The last has 1. The second is
        by default the papers': 0.1, or 1 under alpha-TIM.
    steps, step_size: Adam's.
    centre: subtract the mean of the support and the queries, which all ViT embeddings share.
    scale: the multiplier of the cosines.
    """

    transductive = True

    def __init__(
        self,
        alpha: float = 1.0,
        support_weight: float = 1.0,
        sure_weight: float | None = None,
        steps: int = 50,
        step_size: float = 1e-3,
        centre: bool = True,
        scale: float = 10.0,
    ) -> None:
        super().__init__()
        if sure_weight is None:
            sure_weight = 0.1 if alpha == 1 else 1.0
        if alpha < 1 or min(support_weight, sure_weight) < 0:
            raise ValueError(
                "alpha must be at least 1, and support_weight and sure_weight at least 0"
            )
        if min(steps, step_size, scale) <= 0:
            raise ValueError("steps, step_size and scale must be above 0")
        self.alpha, self.support_weight, self.sure_weight = alpha, support_weight, sure_weight
        self.steps, self.step_size, self.centre, self.scale = steps, step_size, centre, scale

    def fit(self, embeddings: Tensor, labels: Tensor) -> Memory:
        prototypes = class_means(normalize(embeddings), labels)
        extra = {"support": embeddings, "labels": labels}
        return Memory(prototypes, metric="cosine", scale=self.scale, extra=extra)

    def score(self, memory: Memory, queries: Tensor) -> Tensor:
        support, labels = memory.extra["support"], memory.extra["labels"]
        if len(queries) < len(memory.references):  # Too few to stand for the classes.
            return memory.logits(queries)
        middle = torch.cat([support, queries]).mean(0) if self.centre else 0
        support, queries = normalize(support - middle), normalize(queries - middle)
        start = class_means(support, labels)
        vectors = start + self.change(start, torch.cat([support, queries]), labels)
        return self.scale * queries @ normalize(vectors).T

    @torch.no_grad()  # Training reaches the backbone through the start and the queries.
    def change(self, start: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        """Return how far Adam moves the class vectors."""
        targets = one_hot(labels, len(start)).to(start)
        vectors, mean, square = start, torch.zeros_like(start), torch.zeros_like(start)
        for step in range(1, self.steps + 1):
            gradient = self.gradient(vectors, features, targets)
            mean = BETAS[0] * mean + (1 - BETAS[0]) * gradient
            square = BETAS[1] * square + (1 - BETAS[1]) * gradient * gradient
            spread = (square / (1 - BETAS[1] ** step)).sqrt() + 1e-8
            vectors = vectors - self.step_size / (1 - BETAS[0] ** step) * mean / spread
        return vectors - start

    def gradient(self, vectors: Tensor, features: Tensor, targets: Tensor) -> Tensor:
        """Written out, it takes a fraction of autograd's time, and many episodes run at once."""
        lengths = vectors.norm(dim=1, keepdim=True).clamp(min=1e-12)
        directions = vectors / lengths
        answers = (self.scale * features @ directions.T).softmax(1)
        known, open_ = answers[: len(targets)], answers[len(targets) :]
        by_answer = self.sure_weight * self.slope(open_) - self.slope(open_.mean(0))
        by_query = open_ * (by_answer - (open_ * by_answer).sum(1, keepdim=True)) / len(open_)
        by_support = self.support_weight * (known - targets) / len(known)
        by_direction = self.scale * torch.cat([by_support, by_query]).T @ features
        along = (by_direction * directions).sum(1, keepdim=True)
        return (by_direction - along * directions) / lengths

    def slope(self, probabilities: Tensor) -> Tensor:
        """Return the entropy's derivative, but for a constant that the softmax cancels."""
        if self.alpha == 1:
            return -(probabilities + 1e-12).log()
        return -self.alpha / (self.alpha - 1) * probabilities ** (self.alpha - 1)
