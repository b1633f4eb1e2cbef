"""The head that a tuning trains through, and then throws away."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from fewvit.heads.contract import Head
from fewvit.heads.records import Episode

SCALE = 16.0
SMOOTHING = 0.1


class Classifier(Head):
    """Cosines between centred embeddings and one vector for each class."""

    centre: Tensor

    def __init__(self, labels: Sequence[str], width: int) -> None:
        super().__init__()
        self._numbers = {label: number for number, label in enumerate(labels)}
        self.weight = nn.Parameter(torch.zeros(len(labels), width))
        self.register_buffer("centre", torch.zeros(width))

    @torch.no_grad()
    def start_at_means(self, embeddings: Tensor, labels: Sequence[str]) -> None:
        """From a random start, the first steps would undo what the backbone knows."""
        self.centre.copy_(embeddings.mean(0))
        sums = torch.zeros_like(self.weight)
        sums.index_add_(0, self._targets(labels), embeddings.to(sums) - self.centre)
        self.weight.copy_(normalize(sums))

    def loss(self, episode: Episode) -> Tensor:
        cosines = normalize(episode.query - self.centre) @ normalize(self.weight).T
        targets = self._targets(episode.classes)[episode.query_labels]
        return cross_entropy(SCALE * cosines, targets, label_smoothing=SMOOTHING)

    def _targets(self, labels: Sequence[str]) -> Tensor:
        numbers = torch.tensor([self._numbers[label] for label in labels])
        return numbers.to(self.weight.device, non_blocking=True)
