"""A head's own `score` over one memory: in torch, or traced into an ONNX graph."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from fewvit.encoders.engine import score_runner
from fewvit.encoders.precision import NotExportableError
from fewvit.errors import first_line
from fewvit.heads import calls
from fewvit.heads.contract import Head
from fewvit.heads.memory import Memory, converted
from fewvit.tensors import trace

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

    def graph(self, samples: np.ndarray) -> bytes:
        """Trace on one embedding and check on the others, since tracing freezes any branch."""
        expected = self.each_alone(samples)
        try:
            with alone():
                graph = trace(self, {"query": torch.tensor(samples[:1])}, ["logits"])
            _require_same(score_runner(graph), samples, expected)
        except Exception as error:
            raise NotExportableError(first_line(error)) from error
        return graph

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


def _require_same(
    run: Callable[[np.ndarray], np.ndarray], samples: np.ndarray, expected: np.ndarray
) -> None:
    allowed = TOLERANCE * np.ptp(expected, axis=1) + ROUNDING * (1 + np.abs(expected).max(1))
    if not (np.abs(run(samples) - expected).max(1) <= allowed).all():
        raise ValueError("the graph gives other scores")
