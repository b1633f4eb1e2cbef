"""A graph compiled by OpenVINO for this CPU: checked once, cached, and loaded as a job needs it.

Loading a model takes one core, and most of a short command's time. So the first few images go
through stages that load side by side. The rest go through the whole, which is a tenth faster.
"""

import hashlib
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import safetensors.numpy

from fewvit.encoders.cache import digest, graph_cache
from fewvit.encoders.onnx_runtime import open_session
from fewvit.encoders.open_vino import Blob, Pipeline, compile_model, gist_of, library, this_cpu
from fewvit.encoders.stages import in_stages
from fewvit.errors import FewvitError
from fewvit.images.drawings import drawing
from fewvit.threads import cores, in_threads

LOWERING_VERSION = 2  # Raise it when the same graph would compile differently.
STAGES = 4
FEW_IMAGES = 8
MOST_DIFFERENCE = 0.5  # From ONNX Runtime, relative. It catches a wrong compilation, not noise.
BUSY_DRAWING = 7  # Plain ones have the most noise.
ANY_SIDE = 224  # Pixels, for checking a graph that takes any size.


class Compilation(NamedTuple):
    blobs: list[Blob]  # One for each stage.
    failure: str = ""  # Why there are none.

    def to_bytes(self) -> bytes:
        parts = {f"{number} {blob.floats}": blob.data for number, blob in enumerate(self.blobs)}
        failure = np.frombuffer(self.failure.encode(), np.uint8)
        return safetensors.numpy.save(parts | {"failure": failure})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        parts = safetensors.numpy.load(data)
        failure = parts.pop("failure").tobytes().decode()
        return cls([Blob(parts[name], name.split()[1]) for name in sorted(parts)], failure)


def compiled_key(sha256: str, threads: int) -> str:
    """All that decides what a graph compiles to, and which numbers that gives."""
    return digest(sha256, threads, LOWERING_VERSION, this_cpu())


class CompiledGraph:
    """Any thread may run it, unless it has a `failure`. So many `threads` share an image."""

    def __init__(self, sha256: str, read_graph: Callable[[], bytes], threads: int) -> None:
        self._sha256, self._read_graph, self._threads = sha256, read_graph, threads
        self._blobs, self.failure = self._compilation(joined=False)
        self._lock, self._images = threading.Lock(), 0
        self._pipeline = lru_cache(1)(self._load)

    def run(self, outputs: Sequence[str], pixels: np.ndarray) -> list[np.ndarray]:
        with self._lock:
            self._images += 1
            if self._images == FEW_IMAGES + 1:
                with suppress(FewvitError):  # The graph's index may be gone by now.
                    self._blobs = self._compilation(joined=True).blobs or self._blobs
            pipeline = self._pipeline(self._images > FEW_IMAGES, os.getpid())
        values = pipeline.run(pixels)
        return [values[name] for name in outputs]

    def _load(self, for_many: bool, process: int) -> Pipeline:
        """A forked process inherits no threads, so it loads its own."""
        streams = max(1, cores() // self._threads) if for_many else 1
        return Pipeline(self._blobs, streams, self._threads)

    def _compilation(self, joined: bool) -> Compilation:
        cache, key = graph_cache(), digest(compiled_key(self._sha256, self._threads), joined)
        if entry := cache.get(key):
            return Compilation.from_bytes(entry)
        graph = self._read_graph()
        try:
            compilation = Compilation(self._compile(graph, joined))
        except MemoryError:  # Another time may have more.
            raise
        except Exception as error:
            compilation = Compilation([], f"OpenVINO cannot run this graph: {gist_of(error)}")
        if hashlib.sha256(graph).hexdigest() == self._sha256:  # No index speaks for another's.
            cache.put(key, compilation.to_bytes())
        return compilation

    def _compile(self, graph: bytes, joined: bool) -> list[Blob]:
        from fewvit.encoders.lowering import lowered

        (ov, core, _), cpu = library(), this_cpu()
        model = core.read_model(lowered(graph, cpu.overflows))
        _, *sides, _ = shape = model.input().partial_shape
        height, width = (side.get_length() if side.is_static else ANY_SIDE for side in sides)
        pixels = drawing(BUSY_DRAWING, (height, width))[None]
        # Only a finder and an inspector take any size. bf16 would move a finder's boxes.
        stages = in_stages(ov, model, 1 if joined else STAGES, head_apart=shape.is_dynamic)
        floats = [cpu.floats] * (len(stages) - 1) + ["fp32" if shape.is_dynamic else cpu.floats]
        jobs = list(zip(stages, floats, strict=True))
        blobs = list(in_threads(lambda job: compile_model(*job, self._threads), jobs))
        found = Pipeline(blobs, 1, self._threads).run(pixels)
        if joined:
            staged = self._pipeline(False, os.getpid()).run(pixels)
            agrees = all(
                np.array_equal(found[name], staged[name]) for name in found.keys() & staged
            )
        else:  # A finder's boxes come in no set order.
            agrees = shape.is_dynamic or _is_near_onnx_runtime(graph, found)
        if not agrees:
            raise ValueError("it gives other numbers")
        return blobs


def _is_near_onnx_runtime(graph: bytes, found: dict[str, np.ndarray]) -> bool:
    session = open_session(graph)
    names = [output.name for output in session.get_outputs()]
    return all(
        np.linalg.norm(found[name] - expected) <= MOST_DIFFERENCE * np.linalg.norm(expected)
        for name, expected in zip(
            names, session.run(names, {"pixels": found["pixels"]}), strict=True
        )
    )
