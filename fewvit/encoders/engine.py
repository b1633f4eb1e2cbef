"""What runs an encoder, and the choice of it for a graph on this machine."""

import hashlib
import os
import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fewvit.encoders.compiled import CompiledGraph, compiled_key
from fewvit.encoders.encoder import Encoder
from fewvit.encoders.onnx_runtime import open_session
from fewvit.encoders.open_vino import gist_of, this_cpu
from fewvit.errors import FewvitError
from fewvit.threads import once

SMALL_GRAPH = 4 * 2**20  # Bytes. Below this, decoding costs more than the network.
ONNX_RUNTIME, OPENVINO, TORCH = "onnxruntime", "openvino", "torch"


@dataclass(frozen=True)
class Engine:
    """`run` takes (images, height, width, 3) bytes, and gives each encoder's (images, width).

    With `batch` 1, every thread runs its own image, and no image can affect another.
    """

    run: Callable[[np.ndarray], Sequence[np.ndarray]]
    key: str  # The same only for engines that give the same vectors. If empty, none are cached.
    batch: int = 1


class Graph(NamedTuple):
    """An ONNX graph from one picture's `pixels`. A compiled copy may save reading it at all."""

    sha256: str
    precision: str  # The least that it may run in.
    size: int
    read: Callable[[], bytes]

    @classmethod
    def of(cls, data: bytes, precision: str) -> Self:
        return cls(hashlib.sha256(data).hexdigest(), precision, len(data), lambda: data)


class Choice(NamedTuple):
    engine: str
    precision: str
    reason: str


class Runner:
    """A graph on the engine that suits this CPU, loaded when the first image needs it.

    The size of a job plays no part in the choice, so that it changes no answer.
    """

    def __init__(self, graph: Graph, threads: int = 1, portable: bool = False) -> None:
        """So many `threads` share an image. If `portable`, it runs as an export of it would."""
        self._graph, self._threads = graph, threads
        self._obstacle = "an export runs there" if portable else _obstacle_to_openvino(graph)
        self._session = once(lambda: open_session(graph.read(), threads))
        self._compiled = once(lambda: CompiledGraph(graph.sha256, graph.read, threads))

    @property
    def key(self) -> str:
        """The same only for runners that give the same numbers."""
        sha256 = self._graph.sha256
        return sha256 if self._obstacle else compiled_key(sha256, self._threads)

    def choice(self) -> Choice:
        stored = "int8" if self._graph.precision == "int8" else "fp32"
        if refusal := self._refusal():
            return Choice(ONNX_RUNTIME, stored, refusal)
        cpu = this_cpu()
        precision = f"int8 and {cpu.floats}" if stored == "int8" else cpu.floats
        return Choice(OPENVINO, precision, f"this x86 CPU has {cpu.units}")

    def run(self, outputs: Sequence[str], pixels: np.ndarray) -> list[np.ndarray]:
        if self._refusal():
            return self._session().run(outputs, {"pixels": pixels})
        return self._compiled().run(outputs, pixels)

    def engine(self, encoders: Sequence[Encoder]) -> Engine:
        outputs = [encoder.output for encoder in encoders]
        return Engine(lambda pixels: self.run(outputs, pixels), self.key)

    def _refusal(self) -> str:
        return self._obstacle or self._compiled().failure


def _obstacle_to_openvino(graph: Graph) -> str:
    """Say why OpenVINO would gain nothing, as far as that is known without compiling."""
    if (asked := os.environ.get("FEWVIT_ENGINE") or "auto") not in ("auto", ONNX_RUNTIME):
        raise FewvitError(f"FEWVIT_ENGINE is {asked!r}. Choose auto or {ONNX_RUNTIME}.")
    if asked == ONNX_RUNTIME:
        return "FEWVIT_ENGINE asks for it"
    if graph.size < SMALL_GRAPH:
        return "it starts sooner, and the network is small"
    if graph.precision == "fp32":
        return "it starts sooner, and is about as fast in fp32"
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return "this is not an x86 CPU"
    try:
        floats = this_cpu().floats
    except (ImportError, RuntimeError) as error:
        return f"OpenVINO does not work here: {gist_of(error)}"
    return "this CPU has no fast bf16" if (graph.precision, floats) == ("bf16", "fp32") else ""
