"""Heads that are wrong on purpose, each in one way."""

import torch
from torch import nn

from fewvit import Head, Memory, Reading, class_means


class NanLoss(Head):
    def loss(self, episode):
        return super().loss(episode) * torch.nan


class Detached(Head):
    def embed(self, tokens):
        return tokens.cls.detach()


class Uphill(Head):
    def loss(self, episode):
        loss = super().loss(episode)
        return 2 * loss.detach() - loss


class Nosy(Head):
    def embed(self, tokens):
        return tokens.cls - tokens.cls.mean(0)


class FirstOnly(Head):
    def fit(self, embeddings, labels):
        return Memory(torch.stack([embeddings[labels == c][0] for c in labels.unique()]))


class EvenShots(Head):
    def fit(self, embeddings, labels):
        return Memory(
            embeddings[labels.argsort()].view(len(labels.unique()), -1, embeddings.shape[1]).mean(1)
        )


class NeedsRivals(Head):
    def fit(self, embeddings, labels):
        means = class_means(embeddings, labels)
        return Memory(means, scale=1 / means.var(0, correction=0).sum())


class ReadsTheTrunk(Head):
    def embed(self, tokens):
        return tokens.cls * tokens.attention(0)[:, 0, 0, :1]


class ScoresItself(Head):
    def fit(self, embeddings, labels):
        class Backwards(Memory):
            def logits(self, queries):
                return -super().logits(queries)

        return Backwards(class_means(embeddings, labels))


class Forgetful(Head):
    steps = 0

    def loss(self, episode):
        self.steps += 1
        return super().loss(episode)

    def fit(self, embeddings, labels):
        return Memory(class_means(embeddings, labels), scale=1.0 + self.steps)


class NeighboursMean(Head):
    def fit(self, embeddings, labels):
        return Memory(class_means(embeddings, labels).roll(1, 0))


class LastClassLost(Head):
    def fit(self, embeddings, labels):
        means = class_means(embeddings, labels)
        return Memory(torch.cat([means[:-1], means[:1]]))


class Farthest(Head):
    def fit(self, embeddings, labels):
        return Memory(-class_means(embeddings, labels), metric="cosine", scale=10.0)


class IgnoresSupport(Head):
    def fit(self, embeddings, labels):
        return Memory(torch.eye(int(labels.max()) + 1, embeddings.shape[1]))


class LearnsOneNumbering(Head):
    def setup(self, labels, shape):
        self.vectors = nn.Parameter(torch.randn(9, shape.width))

    def fit(self, embeddings, labels):
        return Memory(self.vectors[: int(labels.max()) + 1], metric="dot")


class WrongSign(Head):
    def loss(self, episode):
        return -super().loss(episode)


class WrongSignWithLayers(WrongSign):
    def setup(self, labels, shape):
        self.layer = nn.Linear(shape.width, 32)

    def embed(self, tokens):
        return self.layer(tokens.cls)


class TargetsByNumber(Head):
    suggests = {"sampling": "batches"}

    def setup(self, labels, shape):
        self.names, self.layer = labels, nn.Linear(shape.width, len(labels))

    def decode(self, embeddings):
        return Reading(self.layer(embeddings)[:, None], self.names)

    def loss(self, episode):
        return nn.functional.cross_entropy(self.layer(episode.query), episode.query_labels)


class ConstantInEval(Head):
    def embed(self, tokens):
        return tokens.cls if self.training else torch.ones_like(tokens.cls)


class RunningMean(Head):
    seen = 0

    def fit(self, embeddings, labels):
        self.seen = (self.seen + embeddings.detach().mean(0)) / 2
        return Memory(
            class_means(embeddings, labels) - self.seen, offset=-self.seen, metric="cosine"
        )


class KeepsSupportOnSelf(Head):
    def fit(self, embeddings, labels):
        self.means = class_means(embeddings, labels)
        return Memory(self.means)

    def score(self, memory, queries):
        return -torch.cdist(queries, self.means)


class ChangesSupport(Head):
    def fit(self, embeddings, labels):
        centre = embeddings.mean(0).detach()
        embeddings.data -= centre
        return Memory(class_means(embeddings, labels), offset=-centre)


class ChangesMemory(Head):
    def score(self, memory, queries):
        memory.references.data *= 1.1
        return memory.logits(queries)


class NanAtOneShot(Head):
    def fit(self, embeddings, labels):
        means = class_means(embeddings, labels)
        spread = (embeddings - means[labels]).square().sum() / (len(labels) - len(means))
        return Memory(means / spread.sqrt(), weight=torch.eye(means.shape[1]) / spread.sqrt())


class SecretlyTransductive(Head):
    def score(self, memory, queries):
        return memory.logits(queries) - memory.logits(queries).mean(0)


class ReadsPositions(Head):
    transductive = True

    def score(self, memory, queries):
        logits = memory.logits(queries)
        sorted_labels = torch.arange(len(queries)) * logits.shape[1] // len(queries)
        return logits + nn.functional.one_hot(sorted_labels, logits.shape[1])


class PreparesNoBuffer(Head):
    centre = None

    def prepare(self, embeddings, labels):
        self.centre = embeddings.mean(0)

    def fit(self, embeddings, labels):
        centre = torch.zeros(()) if self.centre is None else self.centre
        return Memory(class_means(embeddings, labels) - centre, metric="cosine", offset=-centre)


class Misspelt(Head):
    def scores(self, memory, queries):
        return -memory.logits(queries)


class OnlyForward(Head):
    def forward(self, support, labels, queries):
        return -torch.cdist(queries, class_means(support, labels))


class LayersInAList(Head):
    def setup(self, labels, shape):
        self.layers = [nn.Linear(shape.width, 32)]

    def embed(self, tokens):
        return self.layers[0](tokens.cls)


class FourWays(Head):
    def score(self, memory, queries):
        return memory.logits(queries)[:, :4]


class EmptyAlone(Head):
    transductive = True

    def fit(self, embeddings, labels):
        means = class_means(embeddings, labels)
        return Memory(torch.zeros_like(means), extra={"means": means})

    def score(self, memory, queries):
        return Memory(memory.extra["means"]).logits(queries)


class ForgetsOffset(Head):
    def fit(self, embeddings, labels):
        return Memory(class_means(embeddings - embeddings.mean(0), labels))


class ForgetsBaseMean(Head):
    def setup(self, labels, shape):
        self.register_buffer("centre", torch.zeros(shape.width))

    def prepare(self, embeddings, labels):
        self.centre = embeddings.mean(0)

    def fit(self, embeddings, labels):
        return Memory(nn.functional.normalize(embeddings - self.centre), labels, "dot", 10.0)


class ForgetsOffsetOfUnits(Head):
    def fit(self, embeddings, labels):
        units = nn.functional.normalize(embeddings)
        means = class_means(nn.functional.normalize(units - units.mean(0)), labels)
        return Memory(means, metric="cosine", scale=10.0, normalize=True)


class ForgetsOffsetInScore(Head):
    def fit(self, embeddings, labels):
        centre = embeddings.mean(0)
        return Memory(class_means(embeddings - centre, labels), extra={"centre": centre})

    def score(self, memory, queries):
        return -torch.cdist(queries, memory.references, p=1)


class AddsOffset(Head):
    def fit(self, embeddings, labels):
        centre = embeddings.mean(0)
        return Memory(class_means(embeddings - centre, labels), metric="cosine", offset=centre)


class CentresQueriesAlone(Head):
    def fit(self, embeddings, labels):
        return Memory(class_means(embeddings, labels), metric="cosine", offset=-embeddings.mean(0))


class AlwaysDropsOut(Head):
    def score(self, memory, queries):
        return memory.logits(nn.functional.dropout(queries, 0.05))


class ScaleAsNumber(Head):
    def setup(self, labels, shape):
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def fit(self, embeddings, labels):
        scale = self.log_scale.exp().item()
        return Memory(class_means(embeddings, labels), metric="cosine", scale=scale)


class ScaleAsPlainTensor(Head):
    def setup(self, labels, shape):
        self.scale = torch.tensor(9.0, requires_grad=True)

    def fit(self, embeddings, labels):
        return Memory(class_means(embeddings, labels), metric="cosine", scale=self.scale)
