"""The models behind one graph: running them in torch, and tracing them to ONNX."""

import copy
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from fewvit.encoders.cache import digest
from fewvit.encoders.engine import Engine
from fewvit.encoders.onnx_runtime import open_session
from fewvit.encoders.precision import Compiler, NotExportableError
from fewvit.errors import FewvitError, first_line
from fewvit.heads import calls
from fewvit.networks.devices import torch_engine
from fewvit.networks.model import Model
from fewvit.tensors import trace


class Network(nn.Module):
    """A model, and any `branches` that go on from its early blocks. Those blocks run once."""

    def __init__(self, model: Model, *branches: Model) -> None:
        super().__init__()
        self.model, self.branches = model, branches
        self._registered = nn.ModuleList(branches)

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        tokens = self.model.backbone(pixels)
        ends = [branch.backbone.beside(tokens, pixels).cls for branch in self.branches]
        return calls.embed(self.model.head, tokens, len(pixels)).float(), *ends

    @cached_property
    def fingerprint(self) -> str:
        return digest([model.fingerprint() for model in (self.model, *self.branches)])

    def engine(self, precision: str) -> Engine:
        """It takes 16 bits only where the index allows as few."""
        device, half = self.model.device, precision != "fp32"
        return torch_engine(self, device, half, self.fingerprint, self.model.batch_size)

    def compiler(self, outputs: Sequence[str]) -> Compiler:
        size = sum(parameter.numel() for parameter in self.parameters())
        return Compiler(self.fingerprint, self.model.preprocess, size, lambda: self._trace(outputs))

    @torch.no_grad()
    def _trace(self, outputs: Sequence[str]) -> bytes:
        """Trace on one image and check on another, since tracing freezes any Python branch."""
        try:
            network, generator = copy.deepcopy(self).cpu(), torch.Generator().manual_seed(0)
            blank, base = network.model.blank_pixels, network.model.backbone
            first, second = (blank().random_(top, generator=generator) for top in (256, 99))
            expected = network(second)
            for branch in network.branches:
                branch.backbone.streamline(self.model.settings.size, base)
            base.streamline(self.model.settings.size)
            graph = trace(network, {"pixels": first}, list(outputs))
            found = open_session(graph).run(None, {"pixels": second.numpy()})
            for ours, exact in zip(found, expected, strict=True):
                if np.linalg.norm(ours - exact.numpy()) > 1e-2 * exact.norm():
                    raise ValueError("the graph gives other embeddings")
        except FewvitError:
            raise
        except Exception as error:
            raise NotExportableError(
                f"The model does not export to ONNX: {first_line(error)}."
            ) from error
        return graph
