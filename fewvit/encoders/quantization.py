"""Turning a graph's linear layers into int8, with standard ONNX operators alone.

Weights get a scale for each output channel. Activations are scaled as they arrive, so that no
image is clipped, however unlike the others it is.

Fixed scales would be hardly faster, and have many times the noise. In ONNX Runtime, the first
version has one scale an image, which suits DINOv2-S on photos. The second has one for each token
after a GELU, for SigLIP and DINOv2-B. The third also keeps the first block in floats, for drawings
and plain backgrounds. OpenVINO scales each token in all three.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx

from fewvit.encoders.graphs import Draft

GELU_FLOOR = -0.17  # The least that it gives.
GELU_ZERO = 16  # So many of the 255 steps lie below zero.
# Without VNNI, x86 adds the products of two neighbouring weights in 16 bits. If no two add up to
# more than this, three quarters of a byte's range are safe. Few columns come near it.
MOST_IN_A_PAIR = 171
OWN = "int8/"  # How the names that the rewriter adds begin.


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
    return rewriter.in_place_of(model)


class Linear(NamedTuple):
    """An int8 layer: `output` is `source @ (whole * steps)`."""

    source: str
    whole: np.ndarray
    steps: np.ndarray
    output: str


def layers_of(graph: Any) -> Iterator[Any]:
    """Yield a graph's nodes, with one `Linear` for each run of them that `quantize` wrote."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    run: list[Any] = []
    for node in graph.node:
        if node.output[0].startswith(OWN) or node.output[0].endswith("/bytes"):
            run.append(node)
        elif run:
            (product,) = (each for each in run if each.op_type == "MatMulInteger")
            values, whole = product.input[:2]
            source = run[0].input[0] if values.startswith(OWN) else values.removesuffix("/bytes")
            factors = (stored.get(each.input[1]) for each in run if each.op_type == "Mul")
            (steps,) = (tensor for tensor in factors if tensor and tensor.dims)
            whole, steps = map(onnx.numpy_helper.to_array, (stored[whole], steps))
            yield Linear(source, whole, steps, node.output[0])
            run = []
        elif node.op_type == "MatMulInteger":
            raise ValueError("its int8 layers come from an early release. Rebuild the index")
        else:
            yield node


def pair_sums(weight: np.ndarray) -> np.ndarray:
    """Return each column's largest sum of rows 0 and 1, 2 and 3, and so on, without its sign."""
    even = len(weight) // 2 * 2
    sums = np.add(weight[:even:2], weight[1::2], dtype=np.float32)
    return np.abs(sums).max(0, initial=0)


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


def _is_matrix(tensor: Any) -> bool:
    return tensor is not None and len(tensor.dims) == 2 and tensor.data_type == tensor.FLOAT


class Rewriter(Draft):
    """ONNX Runtime fuses each product with the scaling around it."""

    def __init__(self) -> None:
        super().__init__(OWN)
        self._quantized: dict[str, list[str]] = {}  # Queries, keys and values share their input.

    def by_image(self, source: str, weight: np.ndarray, output: str) -> None:
        """Write `source @ weight`, with one scale for all of an image's tokens."""
        if source not in self._quantized:
            self._quantized[source] = [f"{source}/{part}" for part in ("bytes", "step", "zero")]
            self.add("DynamicQuantizeLinear", [source], self._quantized[source])
        values, step, zero = self._quantized[source]
        product, weight_steps = self._product(values, zero, weight)
        self.add("Mul", [product, self.apply("Mul", step, weight_steps)], [output])

    def by_token(self, source: str, weight: np.ndarray, output: str) -> None:
        """After a GELU, a few tokens hold values a thousand times the rest. Each gets a scale."""
        rows = self.apply("Reshape", source, np.array([-1, len(weight)]))
        peaks = self.apply("ReduceMax", rows, np.array([1]), keepdims=0)
        steps = self.apply("Mul", peaks, np.float32(1 / (255 - GELU_ZERO)))
        steps = self.apply("Max", steps, np.float32(-GELU_FLOOR / GELU_ZERO))
        zeros = self.apply("Expand", np.uint8(GELU_ZERO), self.apply("Shape", steps))
        values = self.apply("QuantizeLinear", rows, steps, zeros, axis=0)
        product, weight_steps = self._product(values, np.uint8(GELU_ZERO), weight)
        product = self.apply("Mul", product, weight_steps)
        product = self.apply("Mul", product, self.apply("Unsqueeze", steps, np.array([1])))
        leading = self.apply("Shape", source, end=-1)
        shape = self.apply("Concat", leading, np.array([-1]), axis=0)
        self.add("Reshape", [product, shape], [output])

    def _product(self, values: str, zero: Any, weight: np.ndarray) -> tuple[str, np.ndarray]:
        """Return the integer product as floats, and the step of each of its columns."""
        steps = np.maximum(np.abs(weight).max(0) / 127, pair_sums(weight) / (MOST_IN_A_PAIR - 1))
        steps = steps.clip(min=1e-20)
        whole = np.rint(weight / steps).astype(np.int8)
        product = self.apply("MatMulInteger", values, whole, zero, np.zeros(len(steps), np.int8))
        return self.apply("Cast", product, to=onnx.TensorProto.FLOAT), steps
