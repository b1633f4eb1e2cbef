"""One episode's loss, within a bound on memory."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fewvit.arrays import in_blocks
from fewvit.heads import calls
from fewvit.heads.records import Episode
from fewvit.networks.devices import autocast, half_precision
from fewvit.networks.model import Model
from fewvit.training.feed import LiveFeed
from fewvit_episodes import Draw

CPU_ACTIVATION_BYTES = 1.25 * 2**30


class Step(nn.Module):
    """Inputs -> the loss's terms. It is a module so that DistributedDataParallel can wrap it.

    An episode of more than `chunk` images is embedded in chunks that keep no activations. The loss
    then gives each embedding its gradient, and each chunk is replayed to carry that back.
    """

    def __init__(self, model: Model, feed: LiveFeed, sample: Tensor) -> None:
        super().__init__()
        self.model, self._feed = model, feed
        if sample.device.type == "cpu" and model.settings.amp and half_precision(sample.device):
            # In bfloat16, a CPU's fused attention is a third as fast as two plain products.
            model.backbone.fuse_attention(False)
        self.chunk = model.settings.chunk or self._chunk_that_fits(sample)
        self._batch_norm = any(isinstance(part, nn.BatchNorm2d) for part in model.modules())
        self._compiled = torch.compile(self._network) if model.settings.compile else self._network

    def embed(self, inputs: Tensor, compiled: bool = False) -> Tensor:
        """The autocast stays outside the compiled part, which would be compiled anew for each."""
        with autocast(inputs.device, self.model.settings.amp):
            return (self._compiled if compiled else self._network)(inputs).float()

    def _network(self, inputs: Tensor) -> Tensor:
        return calls.embed(self.model.head, self._feed.tokens(inputs), len(inputs))

    @torch.no_grad()
    def embed_plain(self, numbers: np.ndarray) -> Tensor:
        """Embed examples as they are."""
        pieces = in_blocks(numbers, self.model.eval().batch_size)
        return torch.cat([self.embed(self._feed.plain(piece)) for piece in pieces])

    def forward(self, inputs: Tensor, draw: Draw, progress: float = 0.0) -> dict[str, Tensor]:
        replayed = partial(checkpoint, self._in_pieces, use_reentrant=False)
        embed = replayed if len(inputs) > self.chunk else self._in_pieces
        parts = [embed(part) for part in inputs.split(self.chunk)]
        support, query = torch.cat(parts).split([len(draw.support), len(draw.query)])
        support_labels, query_labels = (
            torch.from_numpy(labels).to(inputs.device, non_blocking=True)
            for labels in (draw.support_labels, draw.query_labels)
        )
        support_labels.class_count = len(draw.classes)  # type: ignore[attr-defined]
        episode = Episode(support, support_labels, query, query_labels, draw.classes, progress)
        return calls.loss_terms(self.model.head, episode)

    def _in_pieces(self, inputs: Tensor) -> Tensor:
        """On a CPU, pieces that fit its cache run a third faster than one large batch."""
        if inputs.device.type != "cpu" or self._batch_norm:
            return self.embed(inputs, compiled=True)
        pieces = inputs.split(self.model.batch_size)
        return torch.cat([self.embed(piece, compiled=True) for piece in pieces])

    def _chunk_that_fits(self, sample: Tensor) -> int:
        """Measure what one more image keeps for the backward pass."""

        def kept_bytes(count: int) -> int:
            storages = {}

            def note(tensor: Tensor) -> Tensor:
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
                return tensor.detach()

            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                self.embed(torch.cat([sample[:1]] * count))
            return sum(storage.nbytes() for storage in storages.values())

        budget = CPU_ACTIVATION_BYTES
        if self.model.device.type == "cuda":
            budget = torch.cuda.mem_get_info(self.model.device)[0] / 2
        return max(1, int(budget / max(1, kept_bytes(2) - kept_bytes(1))))
