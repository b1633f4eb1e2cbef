"""Power transform, and class centres by optimal transport."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from fewvit import Head, Memory, class_means


class PTMAP(Head):
    """Class centres, moved so that the queries divide evenly among them (transductive).

    Hu, Gripon and Pateux, Leveraging the Feature Distribution in Transfer-based Few-Shot Learning
    (2021). It gives every class the same number of queries, and so fails where that is untrue.

    power: each value is raised to it, and keeps its sign. The paper's 0.5 evens out the skewed
        values of a ReLU, and a ViT's do as well without.
    centre: subtract the mean of the support from it, and that of the queries from them.
    steps, step_size: how often the centres move, and what share of the way.
    rounds: Sinkhorn's rounds in each sharing-out.
    scale: the multiplier of the squared distances, which the paper calls lambda.
    """

    transductive = True

    def __init__(
        self,
        power: float = 1.0,
        centre: bool = True,
        steps: int = 10,
        step_size: float = 0.2,
        rounds: int = 20,
        scale: float = 10.0,
    ) -> None:
        super().__init__()
        if min(power, steps, step_size, rounds, scale) <= 0 or step_size > 1:
            raise ValueError(
                "power, steps, step_size, rounds and scale must be above 0, and step_size at most 1"
            )
        self.power, self.centre, self.steps, self.step_size = power, centre, steps, step_size
        self.rounds, self.scale = rounds, scale

    def fit(self, embeddings: Tensor, labels: Tensor) -> Memory:
        prototypes = class_means(normalize(embeddings), labels)
        extra = {"support": embeddings, "labels": labels}
        return Memory(prototypes, metric="cosine", scale=2 * self.scale, extra=extra)

    def score(self, memory: Memory, queries: Tensor) -> Tensor:
        labels, classes = memory.extra["labels"], len(memory.references)
        if len(queries) < classes:  # Too few to share out.
            return memory.logits(queries)
        support, queries = self.transformed(memory.extra["support"]), self.transformed(queries)
        features, known = torch.cat([support, queries]), one_hot(labels, classes).to(queries)
        centres = class_means(support, labels)
        for _ in range(self.steps):
            shares = torch.cat([known, self.shared_out(queries, centres).softmax(1)])
            means = shares.T @ features / shares.sum(0)[:, None]
            centres = centres + self.step_size * (means - centres)
        return self.shared_out(queries, centres)

    def transformed(self, embeddings: Tensor) -> Tensor:
        features = embeddings.sign() * (embeddings.abs() + 1e-6) ** self.power
        if not self.centre:
            return features
        features = normalize(features)
        return normalize(features - features.mean(0))

    def shared_out(self, queries: Tensor, centres: Tensor) -> Tensor:
        """Return logits whose softmax gives each class as much. In logs, nothing underflows."""
        logits = self.scale * (2 * queries @ centres.T - centres.square().sum(1))
        for _ in range(self.rounds):
            logits = logits.log_softmax(1).log_softmax(0)
        return logits
