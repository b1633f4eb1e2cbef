"""Prototype rectification."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fewvit import Head, Memory, class_means


class BDCSPN(Head):
    """Class means, corrected with the queries that they attract (transductive).

    Liu, Song and Qin, Prototype Rectification for Few-Shot Learning (2020). Each query joins its
    nearest class, and the class's mean is taken again, with more weight on its typical members.

    sharpness: a member's weight is exp(sharpness x its cosine to the class mean).
    align: first move the queries, so that their mean is the support's.
    centre: subtract the mean of the support and the queries, which all ViT embeddings share.
    scale: the multiplier of the final cosines.
    """

    transductive = True

    def __init__(
        self,
        sharpness: float = 1.0,
        align: bool = True,
        centre: bool = True,
        scale: float = 20.0,
    ) -> None:
        super().__init__()
        if sharpness < 0 or scale <= 0:
            raise ValueError("sharpness must be at least 0, and scale above 0")
        self.sharpness, self.align, self.centre = sharpness, align, centre
        self.scale = scale

    def fit(self, embeddings: Tensor, labels: Tensor) -> Memory:
        prototypes = class_means(normalize(embeddings), labels)
        extra = {"support": embeddings, "labels": labels}
        return Memory(prototypes, metric="cosine", scale=self.scale, extra=extra)

    def score(self, memory: Memory, queries: Tensor) -> Tensor:
        support, labels = memory.extra["support"], memory.extra["labels"]
        classes = len(memory.references)
        if len(queries) < classes:  # Too few to stand for the classes.
            return memory.logits(queries)
        middle = torch.cat([support, queries]).mean(0) if self.centre else 0
        support, queries = normalize(support - middle), normalize(queries - middle)
        if self.align:
            queries = queries + support.mean(0) - queries.mean(0)
        members = torch.cat([support, queries])
        cosines = normalize(members) @ normalize(class_means(support, labels)).T
        owners = torch.cat([labels, cosines[len(support) :].argmax(1)])
        is_member = owners[:, None] == torch.arange(classes, device=owners.device)
        weights = (self.sharpness * cosines).masked_fill(~is_member, -torch.inf).softmax(0)
        return self.scale * normalize(queries) @ normalize(weights.T @ members).T
