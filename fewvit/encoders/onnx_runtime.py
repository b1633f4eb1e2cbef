"""ONNX Runtime, which runs any graph on any CPU."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

# The graph c = MatMulInteger(a, b), for 4 x 4 bytes. Importing onnx to write it would take longer
# than a prediction.
BYTE_PRODUCT = bytes.fromhex(
    "08073a5c0a180a01610a0162120163220d4d61744d756c496e74656765721201705a"
    "130a0161120e0a0c080212080a0208040a0208045a130a0162120e0a0c080312080a"
    "0208040a02080462130a0163120e0a0c080612080a0208040a02080442040a00100d"
)


def load_onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read on import.
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def open_session(graph: bytes, threads: int = 1) -> Any:
    """For many images, one a thread beats many threads for each."""
    return _open(graph, int8_overflows(), threads)


@cache
def int8_overflows() -> bool:
    """Without VNNI, x86 adds byte products in 16 bits. The cure halves the speed, so ask first."""
    inputs = {"a": np.full((4, 4), 255, np.uint8), "b": np.full((4, 4), 127, np.int8)}
    (product,) = _open(BYTE_PRODUCT, careful_int8=False).run(None, inputs)
    return bool((product != 4 * 255 * 127).any())


def _open(graph: bytes, careful_int8: bool, threads: int = 1) -> Any:
    runtime = load_onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = 3
    options.add_session_config_entry("session.x64quantprecision", str(int(careful_int8)))
    session = runtime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    session._model_bytes = None  # This copy doubles its size, and only serves to change providers.
    return session


def score_runner(graph: bytes) -> Callable[[np.ndarray], np.ndarray]:
    """Return (queries, width) -> (queries, classes), for a graph that takes one query."""
    session = open_session(graph)

    def run(vectors: np.ndarray) -> np.ndarray:
        return np.concatenate([session.run(None, {"query": each[None]})[0] for each in vectors])

    return run
