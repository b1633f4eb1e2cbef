"""Joining ONNX graphs."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import compose, helper

from fewvit.encoders.encoder import Encoder


def side_by_side(encoders: Sequence[Encoder], graphs: Mapping[str, bytes]) -> bytes:
    """Return one graph from `pixels` to the `embedding` of an ensemble with these graphs."""
    models = [
        compose.add_prefix(onnx.load_from_string(graph), f"{name}/", rename_inputs=False)
        for name, graph in graphs.items()
    ]
    nodes = [node for model in models for node in model.graph.node]
    constants = [tensor for model in models for tensor in model.graph.initializer]
    parts = [f"{encoder.base or encoder.name}/{encoder.output}" for encoder in encoders]
    for number, encoder in enumerate(encoders):
        if encoder.weight is not None:
            unit, weight, part = (f"{encoder.name} {step}" for step in ("unit", "weight", "part"))
            nodes.append(helper.make_node("LpNormalization", [parts[number]], [unit]))
            nodes.append(helper.make_node("Mul", [unit, weight], [part]))
            constants.append(onnx.numpy_helper.from_array(np.array(encoder.weight, "f4"), weight))
            parts[number] = part
    nodes.append(helper.make_node("Concat", parts, ["embedding"], axis=1))
    return remade(models[0], nodes, constants, ["embedding"])


def remade(
    model: onnx.ModelProto,
    nodes: Sequence[onnx.NodeProto],
    constants: Sequence[onnx.TensorProto],
    outputs: Sequence[str] = (),
) -> bytes:
    """Return a graph with the model's inputs and versions. Its outputs stay unless named."""
    named = [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [1, None]) for n in outputs]
    gives = named or model.graph.output
    graph = helper.make_graph(nodes, model.graph.name, model.graph.input, gives, constants)
    versions = {"ir_version": model.ir_version, "opset_imports": model.opset_import}
    return helper.make_model(graph, **versions).SerializeToString()


def chained(
    first: bytes, second: bytes, links: dict[str, str], prefix: str, gives: list[str]
) -> bytes:
    """Return a graph in which the first one's outputs feed the second's inputs, as far as used."""
    before, after = onnx.load_from_string(first), onnx.load_from_string(second)
    if before.opset_import[0].version != (opset := after.opset_import[0].version):
        before = onnx.version_converter.convert_version(before, opset)  # From an older release.
    after = compose.add_prefix(after, prefix, rename_inputs=False, rename_outputs=False)
    before.ir_version = after.ir_version = max(before.ir_version, after.ir_version)
    used = {value.name for value in after.graph.input}
    pairs = [(output, taken) for output, taken in links.items() if taken in used]
    return compose.merge_models(before, after, pairs, outputs=gives).SerializeToString()
