"""Matching networks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fewvit import Head, Memory, Shape


class Matching(Head):
    """Softmax attention over cosine similarity to every support image, summed by class.

    Vinyals et al., Matching Networks for One Shot Learning (2016). The paper has no `scale`.

    scale: where the learned multiplier of the cosines starts.
    context: the paper's full context embeddings, in which LSTMs refine the support and each query
        in the light of the whole support. They need training.
    reads: with `context`, how many times a query attends to the support. It is the paper's K.
    """

    def __init__(self, scale: float = 20.0, context: bool = False, reads: int = 3) -> None:
        super().__init__()
        if scale <= 0 or reads < 1:
            raise ValueError("scale and reads must be above 0")
        self.log_scale = nn.Parameter(torch.tensor(math.log(scale)))
        self.context = context
        if context:  # Otherwise the memory's own rule answers, which an index can compress.
            self.reads, self.score = reads, self.score_in_context  # type: ignore[method-assign]

    def setup(self, labels: Sequence[str], shape: Shape) -> None:
        if self.context:
            self.support_lstm = nn.LSTM(shape.width, shape.width, bidirectional=True)
            self.query_lstm = nn.LSTMCell(2 * shape.width, shape.width)

    def fit(self, embeddings: Tensor, labels: Tensor) -> Memory:
        if self.context:
            order = reading_order(embeddings)
            embeddings, labels = self.support_in_context(embeddings[order]), labels[order]
        return Memory(embeddings, classes=labels, metric="cosine", scale=self.log_scale.exp())

    def score_in_context(self, memory: Memory, queries: Tensor) -> Tensor:
        return memory.logits(self.queries_in_context(queries, memory.references))

    def support_in_context(self, support: Tensor) -> Tensor:
        """The paper's g(x, S), of appendix A.2."""
        forwards, backwards = self.support_lstm(support)[0].chunk(2, dim=1)
        return support + forwards + backwards

    def queries_in_context(self, queries: Tensor, support: Tensor) -> Tensor:
        """The paper's f(x, S), of appendix A.1."""
        hidden, cell = queries, torch.zeros_like(queries)
        for _ in range(self.reads):
            read = (hidden @ support.T).softmax(1) @ support
            output, cell = self.query_lstm(torch.cat([queries, read], dim=1), (hidden, cell))
            hidden = output + queries
        return hidden


def reading_order(support: Tensor) -> Tensor:
    """An LSTM takes a sequence, and the support is a set. So its values alone decide the order."""
    ramp = torch.linspace(0, 1, support.shape[1], device=support.device)
    return (support * ramp).sum(1).argsort()
