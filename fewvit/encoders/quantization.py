"""Turning a graph's linear layers into int8, with standard ONNX operators alone.

Weights get a scale for each output channel. Activations are scaled as they arrive, so that no
image is clipped, however unlike the others it is.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx

from fewvit.encoders.graphs import remade

GELU_FLOOR = -0.17  # The least that it gives.
GELU_ZERO = 16  # So many of the 255 steps lie below zero.


class Scheme(NamedTuple):
    """How much care to take. Each step of it costs a twentieth to a tenth of the speed."""

    by_token: bool = False  # After a GELU. SigLIP needs it.
    spared: float = 0.0  # The first layers stay in fp32, until they hold this share of the weights.


# The last spares the first block of twelve, where plain backgrounds pick up most of their error.
SCHEMES = (Scheme(), Scheme(by_token=True), Scheme(by_token=True, spared=0.07))


def quantize(graph: bytes, scheme: Scheme) -> bytes:
    model = onnx.load_from_string(graph)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    after_gelu = {node.output[0] for node in model.graph.node if node.op_type == "Gelu"}
    sizes = {
        node.output[0]: np.prod(stored[node.input[1]].dims)
        for node in model.graph.node
        if node.op_type == "MatMul" and _is_matrix(stored.get(node.input[1]))
    }
    left_to_spare, rewriter = scheme.spared * sum(sizes.values()), Rewriter()
    for node in model.graph.node:
        output = node.output[0]
        if output in sizes and left_to_spare <= 0:
            source, weight = node.input[0], onnx.numpy_helper.to_array(stored[node.input[1]])
            if scheme.by_token and source in after_gelu:
                rewriter.by_token(source, weight, output)
            else:
                rewriter.by_image(source, weight, output)
        else:
            left_to_spare -= sizes.get(output, 0)
            rewriter.nodes.append(node)
    used = set(_inputs(rewriter.nodes))
    constants = [tensor for name, tensor in stored.items() if name in used] + rewriter.constants
    return remade(model, rewriter.nodes, constants)


def with_unsigned_weights(graph: bytes) -> bytes:
    """Return the same products, in a form that overflows on no CPU and needs no session option."""
    model = onnx.load_from_string(graph)
    products = (node for node in model.graph.node if node.op_type == "MatMulInteger")
    weights_and_zeros = {name for node in products for name in node.input[1::2]}
    for tensor in model.graph.initializer:
        if tensor.name in weights_and_zeros and tensor.data_type == tensor.INT8:
            shifted = onnx.numpy_helper.to_array(tensor).astype(np.int16) + 128
            tensor.CopyFrom(onnx.numpy_helper.from_array(shifted.astype(np.uint8), tensor.name))
    return model.SerializeToString()


def _inputs(nodes: Iterable[Any]) -> Iterator[str]:
    """Yield what the nodes read, in the bodies of their branches and loops too."""
    for node in nodes:
        yield from node.input
        for attribute in node.attribute:
            yield from _inputs(attribute.g.node)


def _is_matrix(tensor: Any) -> bool:
    return tensor is not None and len(tensor.dims) == 2 and tensor.data_type == tensor.FLOAT


class Rewriter:
    """Collects the new graph. ONNX Runtime fuses each product with the scaling around it."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._quantized: dict[str, list[str]] = {}  # Queries, keys and values share their input.

    def by_image(self, source: str, weight: np.ndarray, output: str) -> None:
        """Write `source @ weight`, with one scale for all of an image's tokens."""
        if source not in self._quantized:
            self._quantized[source] = [f"{source}/{part}" for part in ("bytes", "step", "zero")]
            self._add("DynamicQuantizeLinear", [source], self._quantized[source])
        values, step, zero = self._quantized[source]
        product, weight_steps = self._product(values, zero, weight)
        self._add("Mul", [product, self._apply("Mul", step, weight_steps)], [output])

    def by_token(self, source: str, weight: np.ndarray, output: str) -> None:
        """After a GELU, a few tokens hold values a thousand times the rest. Each gets a scale."""
        rows = self._apply("Reshape", source, np.array([-1, len(weight)]))
        peaks = self._apply("ReduceMax", rows, np.array([1]), keepdims=0)
        steps = self._apply("Mul", peaks, np.float32(1 / (255 - GELU_ZERO)))
        steps = self._apply("Max", steps, np.float32(-GELU_FLOOR / GELU_ZERO))
        zeros = self._apply("Expand", np.uint8(GELU_ZERO), self._apply("Shape", steps))
        values = self._apply("QuantizeLinear", rows, steps, zeros, axis=0)
        product, weight_steps = self._product(values, np.uint8(GELU_ZERO), weight)
        product = self._apply("Mul", product, weight_steps)
        product = self._apply("Mul", product, self._apply("Unsqueeze", steps, np.array([1])))
        leading = self._apply("Shape", source, end=-1)
        shape = self._apply("Concat", leading, np.array([-1]), axis=0)
        self._add("Reshape", [product, shape], [output])

    def _product(self, values: str, zero: Any, weight: np.ndarray) -> tuple[str, np.ndarray]:
        """Return the integer product as floats, and the step of each of its columns."""
        steps = np.abs(weight).max(0).clip(min=1e-20) / 127
        whole = np.rint(weight / steps).astype(np.int8)
        product = self._apply("MatMulInteger", values, whole, zero, np.zeros(len(steps), np.int8))
        return self._apply("Cast", product, to=onnx.TensorProto.FLOAT), steps

    def _apply(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node that takes names or arrays, and return the name of its output."""
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        output = f"int8/{len(self.nodes)}"
        self._add(operator, names, [output], **attributes)
        return output

    def _add(self, operator: str, inputs: list[str], outputs: list[str], **attributes: Any) -> None:
        self.nodes.append(onnx.helper.make_node(operator, inputs, outputs, **attributes))

    def _constant(self, value: Any) -> str:
        name = f"int8/constant{len(self.constants)}"
        self.constants.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        return name
