"""Exporting a module to ONNX, and joining two graphs."""

from __future__ import annotations

import io
import warnings
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

OPSET = 20  # The first with GELU as one operator.
MOST_BYTES = 2 * 10**9  # Protobuf's limit on one graph.


def trace(
    module: torch.nn.Module,
    example: torch.Tensor | tuple[torch.Tensor, ...],
    takes: str | list[str],
    gives: str,
) -> bytes:
    """Export for the example's shape.

    torch has deprecated its tracing exporter, but that is many times quicker than the one built on
    `torch.export`, and every edit of an index may need it. So it serves for as long as it exists.
    """
    import torch

    inputs = example if isinstance(example, tuple) else (example,)
    options: dict[str, Any] = {
        "input_names": [takes] if isinstance(takes, str) else takes,
        "output_names": [gives],
        "opset_version": OPSET,
    }
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        if can_trace():
            return _traced(module.eval(), inputs, options)
        program = torch.onnx.export(module.eval(), inputs, dynamo=True, verbose=False, **options)
        assert program
        return program.model_proto.SerializeToString()


@cache
def can_trace() -> bool:
    import torch

    try:
        return bool(_traced(torch.nn.ReLU(), (torch.zeros(1),), {}))
    except Exception:  # How a later torch will refuse is not known.
        return False


def _traced(module: torch.nn.Module, inputs: tuple[Any, ...], options: dict[str, Any]) -> bytes:
    import torch

    stream = io.BytesIO()
    torch.onnx.export(module, inputs, stream, dynamo=False, **options)  # type: ignore[arg-type]
    return stream.getvalue()


def chained(
    first: bytes, second: bytes, links: dict[str, str], prefix: str, gives: list[str]
) -> bytes:
    """Return a graph in which the first one's outputs feed the second's inputs, as far as used."""
    import onnx

    before, after = onnx.load_from_string(first), onnx.load_from_string(second)
    if next(entry.version for entry in before.opset_import if not entry.domain) != OPSET:
        before = onnx.version_converter.convert_version(before, OPSET)  # From an older release.
    after = onnx.compose.add_prefix(after, prefix, rename_inputs=False, rename_outputs=False)
    before.ir_version = after.ir_version = max(before.ir_version, after.ir_version)
    used = {value.name for value in after.graph.input}
    pairs = [(output, taken) for output, taken in links.items() if taken in used]
    return onnx.compose.merge_models(before, after, pairs, outputs=gives).SerializeToString()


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
