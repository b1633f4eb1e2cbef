"""Running an exported graph in ONNX Runtime. Nothing here needs torch."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np


def load_onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read on import.
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def open_session(graph: bytes) -> Any:
    """Return a one-thread session. One image a thread beats many threads an image."""
    runtime = load_onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    return runtime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def graph_runner(graph: bytes) -> Callable[[np.ndarray], np.ndarray]:
    session = open_session(graph)

    def run(pixels: np.ndarray) -> np.ndarray:
        return session.run(["embedding"], {"pixels": pixels})[0].copy()

    return run
