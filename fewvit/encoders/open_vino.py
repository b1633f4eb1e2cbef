"""OpenVINO: loading it, what it finds in this CPU, and running what it has compiled."""

import ctypes
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fewvit.threads import in_threads, once

KERNELS_KEPT = 100  # Each size of scene brings its own, and by default thousands stay.

Values = dict[str, np.ndarray]


class Cpu(NamedTuple):
    instructions: str  # As OpenVINO names them, with its own version.
    overflows: bool  # Without VNNI, it adds two byte products in 16 bits.
    floats: str  # The faster of fp32 and bf16.

    @property
    def units(self) -> str:
        if "AMX" in self.instructions:
            return "AMX"
        if self.floats == "bf16":
            return "VNNI and fast bf16"
        return "neither VNNI nor bf16" if self.overflows else "VNNI, but no fast bf16"


class Library(NamedTuple):
    ov: Any
    core: Any
    process: int  # That loaded it. A forked one has none of its threads.


@once
def library() -> Library:
    """Its model converter reports every import to Intel, so that part is kept from loading."""
    if blocked := (converter := "openvino.tools.ovc") not in sys.modules:
        sys.modules[converter] = None  # type: ignore[assignment]
    try:
        import openvino
    finally:
        if blocked:
            del sys.modules[converter]
    core = openvino.Core()
    if sys.platform != "win32":  # Freeing it in a child would join threads that are not there.
        os.register_at_fork(
            after_in_child=lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(core))
        )
    return Library(openvino, core, os.getpid())


@once
def this_cpu() -> Cpu:
    """Ask a tiny product of the largest bytes, which obeys any cap on instructions as well."""
    (ov, core, _), width = library(), 64
    ops, ends = ov.opset13, [np.float32(0), np.float32(255)]
    given = ops.parameter([width, width], np.float32)
    weights = ops.multiply(ops.convert(np.full((width, width), 127, np.int8), "f32"), np.float32(2))
    product = ops.matmul(ops.fake_quantize(given, *ends, *ends, 256), weights, False, False)
    probe = core.compile_model(ov.Model([product], [given]), "CPU", _settings("fp32", 1, 1))
    found = probe(np.full((width, width), 255, np.float32))[0]
    formats = core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    instructions = " ".join([probe.get_property("RUNTIME_REQUIREMENTS"), *formats])
    # Intel's bf16 is slower than its fp32, until AMX.
    by_amd = "AMD" in core.get_property("CPU", "FULL_DEVICE_NAME")
    fast = "BF16" in formats and ("AMX" in instructions or (by_amd and "bfloat16" in instructions))
    overflows = bool((found != 2 * 127 * 255 * width).any())
    return Cpu(instructions, overflows, "bf16" if fast else "fp32")


class Blob(NamedTuple):
    """A compiled model. It does not remember its floats, and would load in bf16 if it could."""

    data: np.ndarray
    floats: str


def compile_model(model: Any, floats: str, threads: int) -> Blob:
    compiled = library().core.compile_model(model, "CPU", _settings(floats, 1, threads))
    return Blob(np.frombuffer(compiled.export_model().getbuffer(), np.uint8), floats)


def gist_of(error: Exception) -> str:
    """OpenVINO's errors begin with the places in its source that they came through."""
    return (str(error).strip() or type(error).__name__).splitlines()[-1]


def _settings(floats: str, streams: int, threads: int) -> dict[str, Any]:
    """With no streams, the caller's thread does the work, so a forked process waits for none."""
    return {
        "INFERENCE_PRECISION_HINT": "bf16" if floats == "bf16" else "f32",
        "NUM_STREAMS": streams if os.getpid() == library().process else 0,
        "INFERENCE_NUM_THREADS": streams * threads,
        "ENABLE_CPU_PINNING": False,
        "ENABLE_HYPER_THREADING": True,
        "CPU_RUNTIME_CACHE_CAPACITY": KERNELS_KEPT,
    }


class Stage:
    """A compiled part of a graph, with so many streams. Each stream takes one image at a time."""

    def __init__(self, blob: Blob, streams: int, threads: int) -> None:
        ov, core, _ = library()
        self._blob = blob  # The model reads it in place.
        tensor = ov.Tensor(blob.data, shared_memory=True)
        self._model = core.import_model(tensor, "CPU", _settings(blob.floats, streams, threads))
        self._takes = [port.any_name for port in self._model.inputs]
        self._gives = [port.names for port in self._model.outputs]
        self._idle: list[Any] = []

    def run(self, values: Values) -> Values:
        try:
            request = self._idle.pop()
        except IndexError:
            request = self._model.create_infer_request()
        # A plain `infer` picks the stream by the calling thread, so two could queue for one.
        request.start_async([values[name] for name in self._takes])
        request.wait()
        outputs = zip(self._gives, request.output_tensors, strict=True)
        made = {name: tensor.data.copy() for names, tensor in outputs for name in names}
        self._idle.append(request)
        return values | made


class Pipeline:
    """A graph's stages, which load side by side."""

    def __init__(self, blobs: Sequence[Blob], streams: int, threads: int) -> None:
        self._stages = list(in_threads(lambda blob: Stage(blob, streams, threads), blobs))

    def run(self, pixels: np.ndarray) -> Values:
        values = {"pixels": pixels}
        for stage in self._stages:
            values = stage.run(values)
        return values
