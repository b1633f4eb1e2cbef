"""The head that fits an index's memory."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import safetensors.torch
import torch

from fewvit.errors import FewvitError
from fewvit.heads.contract import Head, Shape
from fewvit.heads.memory import Memory
from fewvit.heads.registry import HeadSpec
from fewvit.models.model import load_weights
from fewvit.system.tensors import pack_tensors


@dataclass
class Fitter:
    """A head on the CPU with all that it takes to make it again, and no backbone."""

    spec: HeadSpec
    labels: list[str]
    shape: Shape
    head: Head

    @torch.no_grad()
    def fit(self, vectors: np.ndarray, classes: np.ndarray) -> Memory:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            memory = self.head.fit(torch.from_numpy(vectors), torch.from_numpy(classes)).numpy()
        arrays = [value for value in vars(memory).values() if isinstance(value, np.ndarray | float)]
        if not all(np.isfinite(array).all() for array in arrays):
            raise FewvitError(f"The head {self.spec.name!r} fitted NaN. Try `fewvit heads check`.")
        return memory

    def pack(self) -> tuple[dict[str, Any], bytes]:
        record = {"spec": asdict(self.spec), "labels": self.labels, "shape": asdict(self.shape)}
        return record, pack_tensors(self.head.state_dict())

    @classmethod
    def unpack(cls, record: dict[str, Any], weights: bytes) -> Fitter:
        spec, (rows, columns) = HeadSpec(**record["spec"]), record["shape"]["grid"]
        shape = Shape(record["shape"]["width"], (rows, columns))
        head = spec.create(record["labels"], shape)
        load_weights(head, safetensors.torch.load(weights), spec)
        return cls(spec, record["labels"], shape, head)
