"""What follows the embedding in an export, traced into a graph that gives `probabilities`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fewvit.heads.contract import Head
from fewvit.heads.ranking import Gallery
from fewvit.tensors import trace
from fewvit_episodes.sampler import positions


def traced(last: nn.Module, inputs: Mapping[str, np.ndarray]) -> bytes:
    return trace(last, {k: torch.tensor(v) for k, v in inputs.items()}, ["probabilities"])


class MemoryScorer(nn.Module):
    """A memory as a graph. A table of each class's references stands in for scatter."""

    def __init__(self, gallery: Gallery, temperature: float) -> None:
        super().__init__()
        memory, self.temperature = gallery.memory, temperature
        self.memory = _in_torch(replace(memory, classes=None))
        self.names = gallery.names and _in_torch(gallery.names)
        owners = (
            range(len(memory.references)) if memory.classes is None else memory.classes.tolist()
        )
        rows = [torch.tensor(row) for _, row in sorted(positions(owners).items())]
        self.table = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)

    def forward(self, embedding: Tensor, logits: Tensor | None = None) -> Tensor:
        if logits is None:
            scores = self.memory.logits(embedding)[:, self.table.clamp(min=0)]
            scores = scores.masked_fill(self.table < 0, -1e30)
            peak = scores.amax(-1)
            logits = peak + (scores - peak[..., None]).exp().sum(-1).log()
        if self.names:
            logits = logits + self.names.logits(embedding)
        return (logits / self.temperature).softmax(-1)[:, None]


def _in_torch(record: Any) -> Any:
    arrays = {key: value for key, value in vars(record).items() if isinstance(value, np.ndarray)}
    return replace(record, **{key: torch.tensor(value) for key, value in arrays.items()})


class Decoder(nn.Module):
    def __init__(self, head: Head) -> None:
        super().__init__()
        self.head = head

    def forward(self, embedding: Tensor) -> Tensor:
        decoded = self.head.decode(embedding)
        assert decoded is not None
        return decoded.logits.softmax(-1)

    @torch.no_grad()
    def probabilities(self, vectors: np.ndarray) -> np.ndarray:
        return self(torch.from_numpy(vectors)).numpy()
