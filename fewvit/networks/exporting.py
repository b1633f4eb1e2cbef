"""What follows the embedding in an export, traced into a graph for one image."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fewvit.arrays import unit
from fewvit.heads.contract import Head
from fewvit.heads.ranking import RIVALS, Gallery, certainty, familiarity
from fewvit.tensors import trace
from fewvit_episodes.sampler import positions

VERDICTS = ("familiarity", "unknown", "sure")  # An index's outputs, beside `probabilities`.


def traced(last: nn.Module, inputs: Mapping[str, np.ndarray], outputs: Sequence[str]) -> bytes:
    return trace(last, {k: torch.tensor(v) for k, v in inputs.items()}, list(outputs))


class Limits(NamedTuple):
    """An index's calibration, with a value for each class that may win."""

    temperature: float
    score: str
    familiarity: np.ndarray  # Below it, a photo is unknown.
    certainty: np.ndarray  # Above it, an answer is sure.
    photos: np.ndarray  # The enrolled embeddings, if the score goes by the nearest.
    owners: np.ndarray  # Each one's class.


class MemoryScorer(nn.Module):
    """A memory as a graph. A table of each class's references stands in for scatter."""

    def __init__(self, gallery: Gallery, limits: Limits) -> None:
        super().__init__()
        memory, self.temperature, self.score = gallery.memory, limits.temperature, limits.score
        self.memory, self.with_photos = _in_torch(replace(memory, classes=None)), len(gallery.ids)
        self.names = gallery.names and _in_torch(gallery.names)
        self.names_alone = gallery.names_alone and _in_torch(gallery.names_alone)
        self.threshold, self.needed = map(torch.tensor, (limits.familiarity, limits.certainty))
        self.photos, self.owners = torch.tensor(unit(limits.photos)), torch.tensor(limits.owners)
        owners = (
            range(len(memory.references)) if memory.classes is None else memory.classes.tolist()
        )
        rows = [torch.tensor(row) for _, row in sorted(positions(owners).items())]
        self.table = nn.utils.rnn.pad_sequence(rows or [torch.zeros(1)], True, padding_value=-1)

    def forward(self, embedding: Tensor, logits: Tensor | None = None) -> tuple[Tensor, ...]:
        logits = self._by_rule(embedding) if logits is None else logits
        if self.names:
            logits = logits + self.names.logits(embedding)
        if self.names_alone:
            logits = self.names_alone.appended(logits, embedding)
        ranked = logits.topk(min(1 + RIVALS, len(self.threshold))).values / self.memory.scale
        if self.score == "image":
            is_own = self.owners == logits[:, : self.with_photos].argmax(1, keepdim=True)
            known = (unit(embedding) @ self.photos.T).masked_fill(~is_own, -1).amax(1)
        else:
            known = familiarity(ranked)[self.score]
        unknown = known < self.threshold[winner := logits.argmax(1)]
        sure = (certainty(ranked, known, self.score) > self.needed[winner]) & ~unknown
        return (logits / self.temperature).softmax(-1)[:, None], known, unknown, sure

    def _by_rule(self, embedding: Tensor) -> Tensor:
        if not self.with_photos:
            return embedding[:, :0]
        scores = self.memory.logits(embedding)[:, self.table.clamp(min=0)]
        scores = scores.masked_fill(self.table < 0, -1e30)
        peak = scores.amax(-1)
        return peak + (scores - peak[..., None]).exp().sum(-1).log()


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
