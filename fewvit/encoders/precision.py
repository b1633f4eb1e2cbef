"""Compile a model once, and choose among its fp32 and int8 graphs."""

import hashlib
import json
import platform
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fewvit.encoders.cache import GIGABYTE, Cache, digest
from fewvit.encoders.engine import graph_runner
from fewvit.encoders.graphs import MOST_BYTES, side_by_side
from fewvit.encoders.quantization import SCHEMES, Scheme, quantize
from fewvit.errors import FewvitError, log
from fewvit.images.decoding import UnreadableError
from fewvit.images.resizing import Preprocess
from fewvit.images.sources import ImageLike
from fewvit.threads import in_threads

PRECISIONS = ("auto", "fp32", "int8")
GRAPH_VERSION = 2  # Raise it when the same model would export differently.
SAMPLE = 16
SMALL_GRAPH = 4 * 2**20  # Bytes. Below this, decoding costs more than the network.
MOST_NOISE = 0.04  # int8's squared error, as a share of the variance between the user's images.
LEAST_SPEED_UP = 1.2
UNTRIED = "there were too few images to check int8 on"


@dataclass(frozen=True)
class Compiled:
    graph: bytes  # Empty if the head cannot be exported.
    precision: str
    reason: str

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(self.graph).hexdigest()

    def followed_by(self, other: "Compiled") -> "Compiled":
        """Join the two embeddings. It counts as int8 if either graph is."""
        if len(self.graph) + len(other.graph) > MOST_BYTES:
            log.warning("The tuned model is over 2 GB, so the index will need torch to predict.")
            return NO_GRAPH
        inexact = other if self.precision == "fp32" else self
        return replace(inexact, graph=side_by_side(self.graph, other.graph))


NO_GRAPH = Compiled(b"", "fp32", "the model does not export to ONNX")


@dataclass(frozen=True)
class Exportable:
    """What compilation needs to know of a model."""

    fingerprint: str
    preprocess: Preprocess
    parameters: int
    export: Callable[[], bytes]  # Gives the fp32 graph, or raises `NotExportableError`.


class Trial(NamedTuple):
    """How an int8 graph did on the user's images."""

    noise: float
    speed_up: float


class Compiler:
    def __init__(self, model: Exportable) -> None:
        self._model, self._identity = model, digest(GRAPH_VERSION, model.fingerprint)
        self._cache = Cache("graphs", 4 * GIGABYTE, shard_digits=0)
        self._graphs: dict[Scheme | None, bytes] = {}

    def choose(self, precision: str, images: Sequence[ImageLike], timed: bool = True) -> Compiled:
        """Unless `timed`, int8 is known to be faster here, and a busy moment cannot rule it out."""
        try:
            scheme, reason = SCHEMES[-1] if precision == "int8" else None, "requested"
            if precision == "auto":
                scheme, reason = self._judge(images, timed)
            return Compiled(self.graph(scheme), "int8" if scheme else "fp32", reason)
        except NotExportableError as error:
            if precision == "int8":
                raise
            log.warning(f"{error} The index will need torch and the head to predict.")
            return NO_GRAPH

    def graph(self, scheme: Scheme | None = None) -> bytes:
        """Without a scheme, it is the fp32 one."""
        if 4 * self._model.parameters > MOST_BYTES:
            raise NotExportableError("The model is over 2 GB, which one ONNX graph cannot hold.")
        if scheme not in self._graphs:
            key = digest(self._identity, scheme)
            if (graph := self._cache.get(key)) is None:
                graph = quantize(self.graph(), scheme) if scheme else self._model.export()
                self._cache.put(key, graph)
            self._graphs[scheme] = graph
        return self._graphs[scheme]

    def _judge(self, images: Sequence[ImageLike], timed: bool) -> tuple[Scheme | None, str]:
        if 4 * self._model.parameters < SMALL_GRAPH:
            return None, "the model is too small to gain from int8"
        preprocess, sample = self._model.preprocess, []
        for number in np.linspace(0, len(images) - 1, min(SAMPLE, len(images))).astype(int):
            with suppress(UnreadableError):
                sample.append(preprocess.pixels(preprocess.open(images[number]))[None])
        if len(sample) < 2:
            return None, UNTRIED
        pixels = hashlib.sha256(b"".join(image.tobytes() for image in sample)).hexdigest()
        key = digest(self._identity, pixels, platform.node(), platform.machine())
        if (verdict := self._cache.get(key)) is None:
            verdict = json.dumps(self._try_schemes(sample)).encode()
            self._cache.put(key, verdict)
        number, (noise, speed_up) = json.loads(verdict)
        reason = f"int8 ran {speed_up:.1f} times as fast, with {noise:.1%} noise"
        passed = noise <= MOST_NOISE and (speed_up >= LEAST_SPEED_UP or not timed)
        return SCHEMES[number] if passed else None, reason

    def _try_schemes(self, sample: list[np.ndarray]) -> tuple[int, Trial]:
        """Return the first scheme that is exact enough, or else the last, and how it did."""
        exact, exact_seconds = _run(self.graph(), sample)
        spread = max(exact.var(0, ddof=1).sum(), 1e-12)
        for scheme in SCHEMES:
            vectors, seconds = _run(self.graph(scheme), sample)
            error = np.square(vectors - exact).sum(1).mean()
            trial = Trial(float(error / spread), exact_seconds / seconds)
            if trial.noise <= MOST_NOISE:
                break
        return SCHEMES.index(scheme), trial


def _run(graph: bytes, sample: list[np.ndarray]) -> tuple[np.ndarray, float]:
    """Return the vectors, and the least time that one took."""
    run = graph_runner(graph)

    def timed(pixels: np.ndarray) -> tuple[np.ndarray, float]:
        began = time.perf_counter()
        return run(pixels)[0], time.perf_counter() - began

    vectors, seconds = zip(*in_threads(timed, sample), strict=True)
    return np.stack(vectors), min(seconds)


class NotExportableError(FewvitError):
    """The head's `embed` does something that ONNX cannot."""
