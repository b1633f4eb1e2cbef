"""The head that fits an index's memory."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import safetensors.torch
import torch

from fewvit.encoders.precision import NotExportableError
from fewvit.errors import log
from fewvit.heads.calls import fit_soundly, scores_each_photo
from fewvit.heads.contract import Head
from fewvit.heads.memory import Memory, Scoring, project, width_taken
from fewvit.heads.names import weigh_names
from fewvit.heads.ranking import Gallery, lead_of
from fewvit.heads.records import Shape
from fewvit.heads.registry import HeadSpec
from fewvit.heads.scoring import Scorer, alone
from fewvit.heads.support import Support
from fewvit.networks.model import load_weights
from fewvit.tensors import pack_tensors

SMALL = 2**22  # Values. Up to here, more threads would mostly wait for each other.
SAMPLES = 16  # Photos that a traced `score` is checked on.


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
        with alone(one_thread=small):
            return fit_soundly(self.head, tensor(vectors), torch.tensor(classes))

    def memory_of(self, support: Support) -> Memory:
        """Fit on the photos and their views."""
        flat = support.flattened()
        return self.fit(flat.vectors, flat.classes)

    def gallery(self, support: Support, ids: np.ndarray) -> Gallery:
        return self.gallery_of(self.memory_of(support), support, ids)

    def gallery_of(self, memory: Memory, support: Support, ids: np.ndarray) -> Gallery:
        """Make the support's memory ready to answer, and add what the class names say."""
        flat = support.flattened()
        if scores_each_photo(self.head):
            gallery = Gallery(_layout(memory, flat), ids)
            gallery.score = Scorer(self.head, memory, len(ids)).each_alone
        else:
            gallery = Gallery(memory, ids)
        if support.names is not None:
            gallery.names = weigh_names(support, lead_of(gallery, flat))
        return gallery

    def scoring(self, memory: Memory, support: Support) -> tuple[Scoring, bytes]:
        """Say what answers for this memory, and return the graph if it is one."""
        if not scores_each_photo(self.head):
            return "together" if self.head.transductive else "memory", b""
        scorer = Scorer(self.head, memory, int(support.classes.max()) + 1)
        try:
            return "graph", scorer.graph(_samples(support.vectors))
        except NotExportableError as error:
            log.warning(
                f"The `score` of the head {self.spec.name} does not export to ONNX ({error}), so "
                "predicting will need torch and the head."
            )
            return "torch", b""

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


def _samples(vectors: np.ndarray) -> np.ndarray:
    """Return some enrolled photos, and blends and jumbles of them, which stand for strangers."""
    photos, rng = vectors[:SAMPLES], np.random.default_rng(0)
    return np.concatenate([photos, (photos + photos[::-1]) / 2, rng.permuted(photos, axis=1)])


def _layout(memory: Memory, support: Support) -> Memory:
    """Return one reference for each class, under the memory's metric if that takes embeddings."""
    if width_taken(memory) != support.vectors.shape[1]:
        memory = Memory(support.vectors, metric="cosine", scale=memory.scale)
    classes = range(support.classes.max() + 1)
    means = np.stack([project(memory, support.vectors_of(number)).mean(0) for number in classes])
    return replace(memory, references=means, classes=None, bias=None, extra={})
