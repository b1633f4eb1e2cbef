"""Exporting a module to ONNX, and quantising the result."""

from __future__ import annotations

import io
import logging
import tempfile
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from fewvit.runtime.session import load_onnxruntime

if TYPE_CHECKING:
    import torch

OPSET = 18


def trace(module: torch.nn.Module, example: torch.Tensor, takes: str, gives: str) -> bytes:
    """Export for the example's shape. The tracing exporter is many times quicker than dynamo's."""
    import torch

    stream = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(),
            (example,),
            stream,  # type: ignore[arg-type]
            input_names=[takes],
            output_names=[gives],
            opset_version=OPSET,
            dynamo=False,
        )
    return stream.getvalue()


def quantize(graph: bytes) -> bytes:
    """Store linear layers as int8, a scale a channel. Activations are scaled as they arrive."""
    load_onnxruntime()
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    silenced = logging.root.manager.disable
    logging.disable(logging.WARNING)  # It advises on the root logger.
    handlers = logging.root.handlers[:]
    try:
        with tempfile.TemporaryDirectory() as folder:
            target = Path(folder, "int8.onnx")
            quantize_dynamic(
                onnx.load_from_string(graph),
                target,
                op_types_to_quantize=["MatMul"],
                per_channel=True,
            )
            return target.read_bytes()
    finally:
        logging.disable(silenced)
        logging.root.handlers[:] = handlers
