"""Joining ONNX graphs."""

from __future__ import annotations

MOST_BYTES = 2 * 10**9  # Protobuf's limit on one graph.


def chained(
    first: bytes, second: bytes, links: dict[str, str], prefix: str, gives: list[str]
) -> bytes:
    """Return a graph in which the first one's outputs feed the second's inputs, as far as used."""
    import onnx

    before, after = onnx.load_from_string(first), onnx.load_from_string(second)
    if before.opset_import[0].version != (opset := after.opset_import[0].version):
        before = onnx.version_converter.convert_version(before, opset)  # From an older release.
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
