"""Compiling a network once, and choosing among its fp32 and int8 graphs."""

import hashlib
import json
import platform
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fewvit.encoders.cache import GIGABYTE, Cache, digest
from fewvit.encoders.engine import open_session
from fewvit.encoders.quantization import SCHEMES, Scheme, quantize
from fewvit.errors import FewvitError, log
from fewvit.images.decoding import UnreadableError
from fewvit.images.drawings import drawing
from fewvit.images.resizing import Preprocess
from fewvit.images.sources import ImageLike
from fewvit.threads import in_threads

GRAPH_VERSION = 3  # Raise it when the same model would export differently.
MOST_BYTES = 2 * 10**9  # Protobuf's limit on one graph.
SAMPLE = 16
SMALL_GRAPH = 4 * 2**20  # Bytes. Below this, decoding costs more than the network.
MOST_NOISE = 0.04  # int8's squared error, as a share of the variance between the user's images.
LEAST_SPEED_UP = 1.2


class NotExportableError(FewvitError):
    """The network does something that ONNX cannot."""


class Compiled(NamedTuple):
    graph: bytes  # Empty if the network cannot be exported.
    precision: str
    reason: str


@dataclass
class Compiler:
    fingerprint: str
    preprocess: Preprocess
    parameters: int
    export: Callable[[], bytes]  # Gives the fp32 graph, or raises `NotExportableError`.
    _graphs: dict[Scheme | None, bytes] = field(default_factory=dict)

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
            return Compiled(b"", "fp32", "the model does not export to ONNX")

    def graph(self, scheme: Scheme | None = None) -> bytes:
        """Without a scheme, it is the fp32 one."""
        if 4 * self.parameters > MOST_BYTES:
            raise NotExportableError("The model is over 2 GB, which one ONNX graph cannot hold.")
        if scheme not in self._graphs:
            self._graphs[scheme] = self._cached(
                scheme, lambda: quantize(self.graph(), scheme) if scheme else self.export()
            )
        return self._graphs[scheme]

    def _cached(self, name: object, make: Callable[[], bytes]) -> bytes:
        cache = Cache("graphs", 4 * GIGABYTE, shard_digits=0)
        if (data := cache.get(key := digest(GRAPH_VERSION, self.fingerprint, name))) is None:
            cache.put(key, data := make())
        return data

    def _judge(self, images: Sequence[ImageLike], timed: bool) -> tuple[Scheme | None, str]:
        """With no photos to go by, only the most careful scheme is tried, on drawings."""
        if 4 * self.parameters < SMALL_GRAPH:
            return None, "the model is too small to gain from int8"
        sample, schemes, where = [], list(SCHEMES), ""
        for number in np.linspace(0, len(images) - 1, min(SAMPLE, len(images))).astype(int):
            with suppress(UnreadableError):
                sample.append(self.preprocess.pixels(self.preprocess.open(images[number])))
        if len(sample) < 2:
            sample = [drawing(number, self.preprocess.size) for number in range(SAMPLE)]
            schemes, where = schemes[-1:], " on drawings"
        key = hashlib.sha256(np.stack(sample).data).hexdigest(), platform.node(), platform.machine()
        verdict = self._cached(key, lambda: json.dumps(self._try(schemes, sample)).encode())
        scheme, noise, speed_up = json.loads(verdict)
        reason = f"int8 ran {speed_up:.1f} times as fast, with {noise:.1%} noise{where}"
        passed = noise <= MOST_NOISE and (speed_up >= LEAST_SPEED_UP or not timed)
        return Scheme(*scheme) if passed else None, reason

    def _try(
        self, schemes: Sequence[Scheme], sample: list[np.ndarray]
    ) -> tuple[Scheme, float, float]:
        """Return the first scheme that is exact enough or else the last, its noise and speed-up."""
        exact, exact_seconds = _run(self.graph(), sample)
        for scheme in schemes:
            outputs, seconds = _run(self.graph(scheme), sample)
            if (noise := max(map(noise_of, outputs, exact))) <= MOST_NOISE:
                break
        return scheme, noise, exact_seconds / seconds


def noise_of(vectors: np.ndarray, exact: np.ndarray) -> float:
    """Return the squared error, as a share of the variance between the images."""
    return float(np.square(vectors - exact).sum(1).mean() / max(exact.var(0, ddof=1).sum(), 1e-12))


def _run(graph: bytes, sample: list[np.ndarray]) -> tuple[list[np.ndarray], float]:
    """Return each output's vectors, and the least time that an image took."""
    session = open_session(graph)

    def timed(pixels: np.ndarray) -> tuple[list[np.ndarray], float]:
        began = time.perf_counter()
        return session.run(None, {"pixels": pixels[None]}), time.perf_counter() - began

    outputs, seconds = zip(*in_threads(timed, sample), strict=True)
    return list(map(np.concatenate, zip(*outputs, strict=True))), min(seconds)
