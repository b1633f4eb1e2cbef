"""What follows the embedding in an export, traced into a graph for one image."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fewvit.arrays import unit
from fewvit.encoders.inspector import side_by_side, tiling
from fewvit.heads.contract import Head
from fewvit.heads.ranking import RIVALS, Gallery, certainty, familiarity
from fewvit.tensors import trace
from fewvit_episodes.sampler import positions

VERDICTS = ("familiarity", "unknown", "sure")  # An index's outputs, beside `probabilities`.


def traced(
    module: nn.Module,
    inputs: Mapping[str, np.ndarray],
    outputs: Sequence[str],
    **free: dict[int, str],
) -> bytes:
    return trace(module, {k: torch.tensor(v) for k, v in inputs.items()}, list(outputs), free)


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
        logits = self.logits(embedding, logits)
        if self.score != "image":
            return self.verdicts(logits, familiarity(self._ranked(logits))[self.score])
        is_own = self.owners == logits[:, : self.with_photos].argmax(1, keepdim=True)
        cosines = (unit(embedding) @ self.photos.T).masked_fill(~is_own, -1)
        return self.verdicts(logits, cosines.amax(1))

    def logits(self, embedding: Tensor, logits: Tensor | None) -> Tensor:
        logits = self._by_rule(embedding) if logits is None else logits
        if self.names:
            logits = logits + self.names.logits(embedding)
        return self.names_alone.appended(logits, embedding) if self.names_alone else logits

    def _ranked(self, logits: Tensor) -> Tensor:
        return logits.topk(min(1 + RIVALS, len(self.threshold))).values / self.memory.scale

    def verdicts(self, logits: Tensor, known: Tensor) -> tuple[Tensor, ...]:
        unknown = known < self.threshold[winner := logits.argmax(1)]
        is_certain = certainty(self._ranked(logits), known, self.score) > self.needed[winner]
        return (
            (logits / self.temperature).softmax(-1)[:, None],
            known,
            unknown,
            is_certain & ~unknown,
        )

    def _by_rule(self, embedding: Tensor) -> Tensor:
        if not self.with_photos:
            return embedding[:, :0]
        scores = self.memory.logits(embedding)[:, self.table.clamp(min=0)]
        scores = scores.masked_fill(self.table < 0, -1e30)
        peak = scores.amax(-1)
        return peak + (scores - peak[..., None]).exp().sum(-1).log()


class Tiler(nn.Module):
    """It cuts a picture of any size as an index does, and says how the tiles join again."""

    def __init__(self, patch: int) -> None:
        super().__init__()
        self.patch = patch

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        sides = (torch.arange(pixels.shape[axis] // self.patch) for axis in (1, 2))
        (tops, rows), (lefts, columns) = map(tiling, sides)
        within = torch.arange(self.patch)
        down, across = (
            (self.patch * each[..., None] + within).flatten(1) for each in (tops, lefts)
        )
        tiles = pixels[0][down][:, :, across].permute(0, 2, 1, 3, 4).flatten(0, 1)
        return pixels.clone(), tiles, rows, columns, lefts


class GoodPatches(NamedTuple):
    """An inspection, with a value for each class that may win."""

    codes: Sequence[np.ndarray]
    limits: Sequence[float]
    weights: np.ndarray  # Of a picture's worst patches.


class PartScorer(nn.Module):
    """It names a part, and then holds its patches against that class's."""

    def __init__(self, naming: MemoryScorer, good: GoodPatches) -> None:
        super().__init__()
        shape = max(map(len, good.codes)), good.codes[0].shape[1]  # A short memory is repeated.
        self.codes = torch.tensor(np.stack([np.resize(each, shape) for each in good.codes]))
        self.naming, self.limits = naming, torch.tensor(good.limits)
        self.weights = torch.tensor(good.weights / good.weights.sum()).float()

    def forward(
        self,
        patches: Tensor,
        rows: Tensor,
        columns: Tensor,
        lefts: Tensor,
        embedding: Tensor,
        logits: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        grid = side_by_side(patches.float(), lefts.shape[0])[rows][:, columns]
        logits = self.naming.logits(embedding, logits)
        memory = unit(self.codes[winner := logits.argmax(1)][0].float())
        heat = (1 - (unit(grid) @ memory.T).amax(2)).clamp(min=0)[None] / self.limits[winner]
        worst = heat.flatten(1).topk(len(self.weights)).values
        return *self.naming.verdicts(logits, 1 - worst @ self.weights), heat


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
