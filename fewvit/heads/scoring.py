"""A head in torch as an index's fitter, with any `score` of its own traced into an ONNX graph."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from fewvit.encoders.onnx_runtime import score_runner
from fewvit.errors import first_line, log
from fewvit.heads import calls
from fewvit.heads.contract import Head
from fewvit.heads.fitter import Fitter
from fewvit.heads.memory import Memory, Scoring, converted, project, width_taken
from fewvit.heads.ranking import Gallery
from fewvit.heads.support import Support
from fewvit.tensors import trace

SMALL = 2**22  # Values. Up to here, more threads would mostly wait for each other.
SAMPLES = 16  # Photos that a traced `score` is checked on.
TOLERANCE = 1e-3  # Of the spread of a query's logits.
ROUNDING = 1e-5  # Of their size.
_turn = threading.RLock()


@contextmanager
def alone(one_thread: bool = True) -> Iterator[None]:
    """Run a head the same way every time. Seeds and threads are global, so callers take turns."""
    with _turn, calls.seeded(0), torch.no_grad():
        usual = torch.get_num_threads()
        torch.set_num_threads(1 if one_thread else usual)
        try:
            yield
        finally:
            torch.set_num_threads(usual)


class TorchFitter(Fitter):
    @cached_property
    def head(self) -> Head:
        head = self.spec.create(self.labels, self.shape)
        calls.load_weights(head, safetensors.torch.load(self.weights), self.spec)
        return head

    def fit(self, vectors: np.ndarray, classes: np.ndarray) -> Memory:
        """Fit the same memory every time. The head gets a copy, unless that is too large."""
        head, small = self.head, vectors.size <= SMALL
        tensor = torch.tensor if small else torch.from_numpy
        with alone(one_thread=small):
            return calls.fit_soundly(head, tensor(vectors), torch.tensor(classes))

    def scoring(self, memory: Memory, support: Support) -> tuple[Scoring, bytes]:
        if not calls.scores_each_photo(self.head):
            return "together" if self.head.transductive else "memory", b""
        # Enrolled photos, and blends and jumbles of them, which stand for strangers.
        photos, rng = support.vectors[:SAMPLES], np.random.default_rng(0)
        samples = np.vstack([photos, (photos + photos[::-1]) / 2, rng.permuted(photos, axis=1)])
        scorer = Scorer(self.head, memory, int(support.classes.max()) + 1)
        expected = scorer.each_alone(samples)
        try:
            with alone():  # Tracing freezes any branch, so the other samples check it.
                graph = trace(scorer, {"query": torch.tensor(samples[:1])}, ["logits"])
            _require_same(score_runner(graph)(samples), expected)
        except Exception as error:
            log.warning(
                f"The `score` of the head {self.spec.name} does not export to ONNX "
                f"({first_line(error)}), so predicting will need torch and the head."
            )
            return "torch", b""
        return "graph", graph

    def _answering(self, memory: Memory, support: Support, ids: np.ndarray) -> Gallery:
        """Where the head scores, one reference for each class only says where photos lie."""
        if not calls.scores_each_photo(self.head):
            return Gallery(memory, ids)
        scorer = Scorer(self.head, memory, len(ids))
        if width_taken(memory) != support.vectors.shape[1]:
            memory = Memory(support.vectors, metric="cosine", scale=memory.scale)
        means = np.stack([project(memory, support.vectors_of(n)).mean(0) for n in range(len(ids))])
        layout = replace(memory, references=means, classes=None, bias=None, extra={})
        return Gallery(layout, ids, scorer.each_alone)


class Scorer(nn.Module):
    """Queries -> logits, for a memory of NumPy arrays with so many classes."""

    def __init__(self, head: Head, memory: Memory, classes: int) -> None:
        super().__init__()
        self.head, self.memory, self.classes = head, converted(memory, _to_torch), classes

    def forward(self, queries: Tensor) -> Tensor:
        return calls.score(self.head, self.memory, queries, self.classes).float()

    def together(self, vectors: np.ndarray) -> np.ndarray:
        return self._run([vectors])

    def each_alone(self, vectors: np.ndarray) -> np.ndarray:
        return self._run(list(vectors[:, None]))

    def _run(self, batches: list[np.ndarray]) -> np.ndarray:
        logits = []
        with alone():
            for batch in batches:
                torch.default_generator.manual_seed(0)  # So that a query's place does not matter.
                logits.append(self(torch.tensor(batch)))
        return calls.require_finite(self.head, torch.cat(logits)).numpy()


def _to_torch(values: np.ndarray | float) -> Tensor:
    tensor = torch.tensor(values)
    return tensor.float() if tensor.is_floating_point() else tensor


def _require_same(found: np.ndarray, expected: np.ndarray) -> None:
    allowed = TOLERANCE * np.ptp(expected, axis=1) + ROUNDING * (1 + np.abs(expected).max(1))
    if not (np.abs(found - expected).max(1) <= allowed).all():
        raise ValueError("the graph gives other scores")
