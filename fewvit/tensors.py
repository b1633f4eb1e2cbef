"""Hashing, storing and tracing torch's tensors and modules."""

import hashlib
import io
import warnings
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch

OPSET = 20  # The first with GELU as one operator.
FLOAT = 1  # As ONNX numbers its types.


def hash_tensors(tensors: Mapping[str, torch.Tensor]) -> str:
    state = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        state.update(name.encode())
        state.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()


def pack_tensors(
    tensors: Mapping[str, torch.Tensor], metadata: dict[str, str] | None = None
) -> bytes:
    """Return a safetensors file. The copies let tensors share memory or have any layout."""
    layout = torch.contiguous_format
    copies = {name: t.detach().cpu().clone(memory_format=layout) for name, t in tensors.items()}
    return safetensors.torch.save(copies, metadata)


def _rms_norm(graph: Any, values: Any, shape: Any, weight: Any, eps: Any) -> Any:
    """Spell out what this opset has no operator for. torch's default `eps` is float32's."""

    def given(value: Any, default: float) -> Any:
        usual = graph.op("Constant", value_t=torch.tensor(default))
        return usual if value.node().mustBeNone() else graph.op("Cast", value, to_i=FLOAT)

    axes = graph.op("Constant", value_t=torch.arange(-shape.type().sizes()[0], 0))
    squares = graph.op("ReduceMean", graph.op("Mul", values, values), axes)
    root = graph.op("Sqrt", graph.op("Add", squares, given(eps, torch.finfo().eps)))
    return graph.op("Mul", graph.op("Div", values, root), given(weight, 1.0))


def trace(
    module: torch.nn.Module,
    inputs: Mapping[str, torch.Tensor],
    outputs: list[str],
    free_axes: Mapping[str, dict[int, str]] | None = None,
) -> bytes:
    """Return an ONNX graph for the shapes of these named inputs, but for any `free_axes`.

    torch has deprecated this exporter, but it is many times as fast as the newer one, and any edit
    of an index may need it.
    """
    stream = io.BytesIO()
    torch.onnx.register_custom_op_symbolic("aten::rms_norm", _rms_norm, OPSET)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            stream,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=outputs,
            opset_version=OPSET,
            dynamic_axes=free_axes,
            dynamo=False,
        )
    return stream.getvalue()
