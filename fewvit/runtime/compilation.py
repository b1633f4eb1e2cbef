"""Compile a model once, and choose between its fp32 and int8 graphs."""

import hashlib
import json
import platform
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fewvit.data.example import ImageLike
from fewvit.data.images import UnreadableError
from fewvit.data.pixels import Preprocess
from fewvit.errors import FewvitError, log
from fewvit.runtime.cache import GIGABYTE, Cache, digest
from fewvit.runtime.graph import quantize
from fewvit.runtime.session import graph_runner
from fewvit.system.threads import in_threads

PRECISIONS = ("auto", "fp32", "int8")
GRAPH_VERSION = 1  # Raise it when the same model would export differently.
SAMPLE = 16
SMALL_GRAPH = 4 * 2**20  # Bytes. Below this, decoding costs more than the network.
MOST_NOISE = 0.04  # int8's squared error, as a share of the variance between the user's images.
LEAST_SPEED_UP = 1.2


@dataclass(frozen=True)
class Compiled:
    graph: bytes  # Empty if the head cannot be exported.
    precision: str
    reason: str

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(self.graph).hexdigest()


@dataclass(frozen=True)
class Exportable:
    """What compilation needs to know of a model."""

    fingerprint: str
    preprocess: Preprocess
    parameters: int
    export: Callable[[], bytes]  # Gives the fp32 graph, or raises `NotExportableError`.


class Compiler:
    def __init__(self, model: Exportable) -> None:
        self._model, self._identity = model, digest(GRAPH_VERSION, model.fingerprint)
        self._cache = Cache("graphs", 4 * GIGABYTE, shard_digits=0)
        self._graphs: dict[str, bytes] = {}

    def choose(self, precision: str, images: Sequence[ImageLike]) -> Compiled:
        try:
            reason = "requested"
            if precision == "auto":
                precision, reason = self._judge(images)
            return Compiled(self.graph(precision), precision, reason)
        except NotExportableError as error:
            if precision == "int8":
                raise
            log.warning(f"{error} The index will need torch and the head to predict.")
            return Compiled(b"", "fp32", "the model does not export to ONNX")

    def graph(self, precision: str) -> bytes:
        if precision not in self._graphs:
            key = digest(self._identity, precision)
            if (graph := self._cache.get(key)) is None:
                graph = (
                    self._model.export() if precision == "fp32" else quantize(self.graph("fp32"))
                )
                self._cache.put(key, graph)
            self._graphs[precision] = graph
        return self._graphs[precision]

    def _judge(self, images: Sequence[ImageLike]) -> tuple[str, str]:
        if 4 * self._model.parameters < SMALL_GRAPH:
            return "fp32", "the model is too small to gain from int8"
        preprocess, sample = self._model.preprocess, []
        for number in np.unique(np.linspace(0, len(images) - 1, SAMPLE).astype(int)):
            with suppress(UnreadableError):
                sample.append(preprocess.pixels(preprocess.open(images[number]))[None])
        if len(sample) < 2:
            return "fp32", "there were too few images to check int8 on"
        pixels = hashlib.sha256(b"".join(image.tobytes() for image in sample)).hexdigest()
        key = digest(self._identity, pixels, platform.node(), platform.machine())
        if (verdict := self._cache.get(key)) is None:
            verdict = json.dumps(self._measure(sample)).encode()
            self._cache.put(key, verdict)
        noise, speed_up = json.loads(verdict)
        reason = f"int8 ran {speed_up:.1f} times as fast, with {noise:.1%} noise"
        return "int8" if noise <= MOST_NOISE and speed_up >= LEAST_SPEED_UP else "fp32", reason

    def _measure(self, sample: list[np.ndarray]) -> tuple[float, float]:
        vectors, seconds = {}, {}
        for precision in ("fp32", "int8"):
            run = graph_runner(self.graph(precision))

            def timed(
                pixels: np.ndarray, run: Callable[..., np.ndarray] = run
            ) -> tuple[np.ndarray, float]:
                began = time.perf_counter()
                return run(pixels)[0], time.perf_counter() - began

            outputs, times = zip(*in_threads(timed, sample), strict=True)
            vectors[precision], seconds[precision] = np.stack(outputs), min(times)
        error = np.square(vectors["int8"] - vectors["fp32"]).sum(1).mean()
        spread = vectors["fp32"].var(0, ddof=1).sum()
        return float(error / max(spread, 1e-12)), seconds["fp32"] / seconds["int8"]


class NotExportableError(FewvitError):
    """The head's `embed` does something that ONNX cannot."""
