"""Exporting a module to ONNX."""

from __future__ import annotations

import io
import warnings
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

OPSET = 20  # The first with GELU as one operator.


def trace(
    module: torch.nn.Module, example: torch.Tensor, takes: str, gives: str, opset: int = OPSET
) -> bytes:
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
            opset_version=opset,
            dynamo=False,
        )
    return stream.getvalue()
