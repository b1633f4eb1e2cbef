"""Writing and joining ONNX graphs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import onnx
from onnx import compose, helper

from fewvit.encoders.encoder import Encoder


class Draft:
    """The nodes and constants of a new graph. The names that it makes up begin with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def apply(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """As `add`, for one output, whose name it returns."""
        self.add(operator, inputs, [output := f"{self.prefix}{len(self.nodes)}"], **attributes)
        return output

    def add(
        self, operator: str, inputs: Sequence[Any], outputs: list[str], **attributes: Any
    ) -> None:
        """Add a node that takes names or arrays."""
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, names, outputs, **attributes))

    def in_place_of(self, model: onnx.ModelProto) -> bytes:
        """Return the graph, with those of the model's constants that it still reads."""
        used = set(_inputs(self.nodes))
        kept = [tensor for tensor in model.graph.initializer if tensor.name in used]
        return remade(model, self.nodes, kept + self.constants)

    def _constant(self, value: Any) -> str:
        name = f"{self.prefix}constant{len(self.constants)}"
        self.constants.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        return name


def _inputs(nodes: Iterable[Any]) -> Iterator[str]:
    """Yield what the nodes read, in the bodies of their branches and loops too."""
    for node in nodes:
        yield from node.input
        for attribute in node.attribute:
            yield from _inputs(attribute.g.node)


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


def image_by_image(graph: bytes, ranks: Mapping[str, int]) -> bytes:
    """Return a graph that takes any number of images, given one that takes one.

    It runs them in turn, since int8 layers would scale an image by its neighbours in a batch.
    `ranks` says how many axes each output has.
    """
    model = onnx.load_from_string(graph)
    ((pixels, *_), prefix) = model.graph.input, f"each{len(model.graph.node)}/"
    body = compose.add_prefix_graph(model.graph, prefix, inplace=True)
    shape = [axis.dim_value or axis.dim_param for axis in pixels.type.tensor_type.shape.dim[1:]]
    first = onnx.numpy_helper.from_array(np.array([0]), f"{prefix}axis")
    given = helper.make_tensor_value_info(f"{prefix}image", onnx.TensorProto.UINT8, shape)
    nodes = [helper.make_node("Unsqueeze", [given.name, first.name], [pixels.name]), *body.node]
    each, outputs = [], []
    for value in body.output:
        name, kind = value.name.removeprefix(prefix), value.type.tensor_type.elem_type
        axes = [None] * (ranks[name] - 1)
        nodes.append(helper.make_node("Squeeze", [value.name, first.name], [f"{value.name}/own"]))
        each.append(helper.make_tensor_value_info(f"{value.name}/own", kind, axes))
        outputs.append(helper.make_tensor_value_info(name, kind, ["images", *axes]))
    body = helper.make_graph(nodes, "image", [given], each, [first, *body.initializer])
    scan = helper.make_node(
        "Scan", ["pixels"], [value.name for value in outputs], body=body, num_scan_inputs=1
    )
    images = helper.make_tensor_value_info("pixels", onnx.TensorProto.UINT8, ["images", *shape])
    versions = {"ir_version": model.ir_version, "opset_imports": model.opset_import}
    whole = helper.make_graph([scan], "batch", [images], outputs)
    return helper.make_model(whole, **versions).SerializeToString()


def over_quarter_turns(graph: bytes) -> bytes:
    """Return a graph whose `embedding` is the mean over a square image and its quarter turns."""
    model = onnx.load_from_string(image_by_image(graph, {"embedding": 2}))
    (scan,), values = model.graph.node, {"last": [-1], "past": [-(2**31)], "across": [2]}
    constants = [onnx.numpy_helper.from_array(np.array(v), name) for name, v in values.items()]
    constants.append(onnx.numpy_helper.from_array(np.array([0]), "turn"))
    nodes, turns = [], ["pixels", "turned 1", "turned 2", "turned 3"]
    for before, after in pairwise(turns):
        backwards = [before, "last", "past", "across", "last"]
        nodes.append(helper.make_node("Slice", backwards, [f"{before} mirrored"]))
        nodes.append(helper.make_node("Transpose", nodes[-1].output, [after], perm=[0, 2, 1, 3]))
    scan.input[0], scan.output[0] = "turns", "embeddings"
    nodes += [helper.make_node("Concat", turns, ["turns"], axis=0), scan]
    nodes.append(helper.make_node("ReduceMean", ["embeddings", "turn"], ["embedding"]))
    return remade(model, nodes, constants, ["embedding"])


def taking_any_size(graph: bytes, name: str, size: tuple[int, int] | None = None) -> bytes:
    """Return a graph whose input has this `name`. With a `size`, it resizes much as Pillow does."""
    model = onnx.load_from_string(graph)
    nodes, constants = [helper.make_node("Identity", [name], ["pixels"])], []
    if size:
        values = {"sides": np.array([1, *size, 3]), "low": np.float32(0), "high": np.float32(255)}
        constants = [onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in values.items()]
        smoothly: dict[str, Any] = {
            "mode": "cubic",
            "cubic_coeff_a": -0.5,
            "antialias": 1,
            "exclude_outside": 1,
        }
        nodes = [
            helper.make_node("Cast", [name], ["large"], to=onnx.TensorProto.FLOAT),
            helper.make_node("Resize", ["large", "", "", "sides"], ["small"], **smoothly),
            helper.make_node("Clip", ["small", "low", "high"], ["within"]),
            helper.make_node("Round", ["within"], ["rounded"]),
            helper.make_node("Cast", ["rounded"], ["pixels"], to=onnx.TensorProto.UINT8),
        ]
    free = helper.make_tensor_value_info(name, onnx.TensorProto.UINT8, [None, None, None, 3])
    model.graph.input[0].CopyFrom(free)
    return remade(model, [*nodes, *model.graph.node], [*constants, *model.graph.initializer])
