"""Exporting a module to ONNX, and joining two graphs."""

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


def side_by_side(first: bytes, second: bytes) -> bytes:
    """Return a graph that gives both the pixels, and joins their embeddings end to end."""
    import onnx

    left, right = (
        onnx.compose.add_prefix(onnx.load_from_string(graph), prefix, rename_inputs=False)
        for graph, prefix in ((first, "first/"), (second, "second/"))
    )
    join = onnx.helper.make_node(
        "Concat", ["first/embedding", "second/embedding"], ["embedding"], axis=1
    )
    output = onnx.helper.make_tensor_value_info("embedding", onnx.TensorProto.FLOAT, [1, None])
    nodes = [*left.graph.node, *right.graph.node, join]
    constants = [*left.graph.initializer, *right.graph.initializer]
    graph = onnx.helper.make_graph(nodes, left.graph.name, left.graph.input, [output], constants)
    return onnx.helper.make_model(
        graph, ir_version=left.ir_version, opset_imports=left.opset_import
    ).SerializeToString()
