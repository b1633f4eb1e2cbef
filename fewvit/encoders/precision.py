"""Exporting a network once, and finding the least precision that the user's images allow.

Speed plays no part, since another machine may answer. That one chooses its engine.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fewvit.encoders.cache import digest, graph_cache
from fewvit.encoders.engine import SMALL_GRAPH
from fewvit.encoders.onnx_runtime import open_session
from fewvit.encoders.quantization import SCHEMES, Scheme, quantize
from fewvit.errors import FewvitError, log
from fewvit.images.decoding import UnreadableError
from fewvit.images.drawings import drawing
from fewvit.images.resizing import Preprocess
from fewvit.images.sources import ImageLike
from fewvit.threads import in_threads

GRAPH_VERSION = 4  # Raise it when the same model would export differently.
MOST_BYTES = 2 * 10**9  # Protobuf's limit on one graph.
SAMPLE = 16
MOST_NOISE = 0.04  # The squared error, as a share of the variance between the user's images.
BF16_NOISE = 1 / 8  # Of int8's, at most. It is reckoned, since this CPU may have no bf16.
MOST_LEFT = 0.8  # Of a graph's size in int8. With more left, most of its work is in other layers.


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

    def choose(self, precision: str, images: Sequence[ImageLike]) -> Compiled:
        try:
            if precision == "auto":
                return self._judge(images)
            graph = self.graph(SCHEMES[-1] if precision == "int8" else None)
            return Compiled(graph, precision, "requested")
        except NotExportableError as error:
            if precision in ("int8", "bf16"):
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
        cache = graph_cache()
        if (data := cache.get(key := digest(GRAPH_VERSION, self.fingerprint, name))) is None:
            cache.put(key, data := make())
        return data

    def _judge(self, images: Sequence[ImageLike]) -> Compiled:
        """With no photos to go by, only the most careful scheme is tried, on drawings."""
        if 4 * self.parameters < SMALL_GRAPH:
            return Compiled(self.graph(), "fp32", "the model is too small to gain from int8")
        if len(self.graph(SCHEMES[0])) > MOST_LEFT * 4 * self.parameters:
            return Compiled(self.graph(), "fp32", "too few of its layers are linear for int8")
        sample, schemes, where = [], list(SCHEMES), ""
        for number in np.linspace(0, len(images) - 1, min(SAMPLE, len(images))).astype(int):
            with suppress(UnreadableError):
                sample.append(self.preprocess.pixels(self.preprocess.open(images[number])))
        if len(sample) < 2:
            sample = [drawing(number, self.preprocess.size) for number in range(SAMPLE)]
            schemes, where = schemes[-1:], " on drawings"
        key = hashlib.sha256(np.stack(sample).data).hexdigest()
        verdict = self._cached(key, lambda: json.dumps(self._try(schemes, sample)).encode())
        scheme, noise = json.loads(verdict)
        reason = f"int8 has {noise:.1%} noise{where}"
        if noise <= MOST_NOISE:
            return Compiled(self.graph(Scheme(*scheme)), "int8", reason)
        precision = "bf16" if noise * BF16_NOISE <= MOST_NOISE else "fp32"
        return Compiled(self.graph(), precision, reason)

    def _try(self, schemes: Sequence[Scheme], sample: list[np.ndarray]) -> tuple[Scheme, float]:
        """Return the first scheme that is exact enough or else the last, and its noise."""
        exact = _run(self.graph(), sample)
        for scheme in schemes:
            if (noise := max(map(noise_of, _run(self.graph(scheme), sample), exact))) <= MOST_NOISE:
                break
        return scheme, noise


def noise_of(vectors: np.ndarray, exact: np.ndarray) -> float:
    """Return the squared error, as a share of the variance between the images."""
    return float(np.square(vectors - exact).sum(1).mean() / max(exact.var(0, ddof=1).sum(), 1e-12))


def _run(graph: bytes, sample: list[np.ndarray]) -> list[np.ndarray]:
    """Return each output's vectors. OpenVINO's finer scales only make them more exact."""
    session = open_session(graph)
    outputs = in_threads(lambda pixels: session.run(None, {"pixels": pixels[None]}), sample)
    return list(map(np.concatenate, zip(*outputs, strict=True)))
