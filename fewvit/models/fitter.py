"""The head that fits an index's memory."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import safetensors.torch
import torch

from fewvit.heads.contract import Head, Shape, fit_soundly
from fewvit.heads.memory import Memory
from fewvit.heads.names import weigh_names
from fewvit.heads.ranking import Gallery, lead_of
from fewvit.heads.registry import HeadSpec
from fewvit.heads.support import Support
from fewvit.models.model import load_weights
from fewvit.system.tensors import pack_tensors

SMALL = 2**22  # Values. Up to here, more threads would mostly wait for each other.
_turn = threading.RLock()


@dataclass
class Fitter:
    """A head on the CPU with all that it takes to make it again, and no backbone."""

    spec: HeadSpec
    labels: list[str]
    shape: Shape
    head: Head

    def fit(self, vectors: np.ndarray, classes: np.ndarray) -> Memory:
        """Fit the same memory every time. The head gets a copy, unless that is too large."""
        small = vectors.size <= SMALL
        tensor = torch.tensor if small else torch.from_numpy
        with _alone(one_thread=small), torch.no_grad():
            return fit_soundly(self.head, tensor(vectors), torch.tensor(classes))

    def gallery(self, support: Support, ids: np.ndarray) -> Gallery:
        """Fit on the photos and their views, and add what the class names say."""
        flat = support.flattened()
        gallery = Gallery(self.fit(flat.vectors, flat.classes), ids)
        if support.names is not None:
            gallery.names = weigh_names(support, lead_of(gallery, flat))
        return gallery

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


@contextmanager
def _alone(one_thread: bool) -> Iterator[None]:
    """Set torch's seed and threads for a while. They are global, so fits take turns."""
    with _turn, torch.random.fork_rng(devices=[]):
        usual = torch.get_num_threads()
        torch.set_num_threads(1 if one_thread else usual)
        torch.default_generator.manual_seed(0)
        try:
            yield
        finally:
            torch.set_num_threads(usual)
