"""Rewriting a stored graph into the form that OpenVINO runs fastest."""

import numpy as np
import onnx

from fewvit.encoders.graphs import Draft
from fewvit.encoders.quantization import GELU_FLOOR, Linear, layers_of, pair_sums

# The normal distribution function, less a half, as a polynomial in x, x**3, x**5 and so on. It is a
# half at GELU_REACH. GELU by it takes less than half the time, and is off by at most 0.0006.
GELU_TERMS = (0.39609549, -0.062141511, 0.007683118, -0.00059123723, 2.5027296e-05, -4.4150292e-07)
GELU_REACH = 3.8


def lowered(graph: bytes, overflows: bool) -> bytes:
    """Return much the same function, still in standard ONNX.

    If the CPU `overflows`, activations keep to bytes so small that these weights cannot make it.
    """
    model = onnx.load_from_string(graph)
    layers, top = list(layers_of(model.graph)), 255
    if overflows:
        pairs = (int(pair_sums(each.whole).max()) for each in layers if isinstance(each, Linear))
        top = min(top, (2**15 - 1) // max([1, *pairs]))
    draft = Lowering(top, by_convolution=overflows)
    right_factors = {node.input[1] for node in model.graph.node if node.op_type == "MatMul"}
    for layer in layers:
        if isinstance(layer, Linear):
            draft.linear(layer)
        elif layer.op_type == "Gelu":
            draft.gelu(layer.input[0], layer.output[0])
        elif layer.op_type == "Transpose" and layer.output[0] in right_factors:
            draft.transpose(layer.input[0], list(layer.attribute[0].ints), layer.output[0])
        else:
            draft.nodes.append(layer)
    return draft.in_place_of(model)


class Lowering(Draft):
    """OpenVINO's int8 needs a fixed range. Each token is scaled to fill it, and back afterwards."""

    def __init__(self, top: int, by_convolution: bool) -> None:
        super().__init__("lowered/")
        self._top, self._after_gelu = top, set[str]()
        self._product = self._convolution if by_convolution else self._matrix_product
        self._quantized: dict[str, tuple[str, str]] = {}  # Queries, keys and values share one.

    def linear(self, layer: Linear) -> None:
        if layer.source not in self._quantized:
            self._quantized[layer.source] = self._quantize(layer.source)
        values, peaks = self._quantized[layer.source]
        self.add("Mul", [self._product(values, layer), peaks], [layer.output])

    def gelu(self, source: str, output: str) -> None:
        near = self.apply("Clip", source, np.float32(-GELU_REACH), np.float32(GELU_REACH))
        squared = self.apply("Mul", near, near)
        total, *terms = np.array(GELU_TERMS[::-1], np.float32)
        for term in terms:
            total = self.apply("Add", self.apply("Mul", squared, total), term)
        share = self.apply("Add", self.apply("Mul", total, near), np.float32(0.5))
        self.add("Mul", [share, source], [output])
        self._after_gelu.add(output)

    def transpose(self, source: str, order: list[int], output: str) -> None:
        """Moving the last axis, as for keys, is slow. A product takes over that step if it can."""
        *outer, rows, columns = order
        if rows == len(order) - 1:
            source = self.apply("Transpose", source, perm=[*outer, columns, rows])
            order = [*range(len(outer)), rows, rows - 1]
        self.add("Transpose", [source], [output], perm=order)

    def _matrix_product(self, values: str, layer: Linear) -> str:
        weight = self.apply("DequantizeLinear", layer.whole, layer.steps, axis=1)
        return self.apply("MatMul", values, weight)

    def _convolution(self, values: str, layer: Linear) -> str:
        """Return the same, for tokens as a row of pixels. On plain AVX2 that is twice as fast."""
        inputs, outputs = layer.whole.shape
        row = self.apply("Reshape", values, np.array([1, 1, -1, inputs]))
        kernel = self.apply("DequantizeLinear", layer.whole.T[..., None, None], layer.steps, axis=0)
        maps = self.apply("Conv", self.apply("Transpose", row, perm=[0, 3, 1, 2]), kernel)
        leading = self.apply("Shape", layer.source, end=-1)
        shape = self.apply("Concat", leading, np.array([outputs]), axis=0)
        return self.apply("Reshape", self.apply("Transpose", maps, perm=[0, 2, 3, 1]), shape)

    def _quantize(self, source: str) -> tuple[str, str]:
        """Return the rounded tokens, which peak at 1, and the peaks that they had."""
        if source in self._after_gelu:
            zero, sizes = (self._top + 1) // 16, source
            least = -GELU_FLOOR * (self._top - zero) / zero
        else:
            zero, sizes, least = (self._top + 1) // 2, self.apply("Abs", source), 1e-6
        peaks = self.apply("Max", self.apply("ReduceMax", sizes, np.array([-1])), np.float32(least))
        scale = np.float32(1 / (self._top - zero)), np.uint8(zero)
        rounded = self.apply("QuantizeLinear", self.apply("Div", source, peaks), *scale)
        return self.apply("DequantizeLinear", rounded, *scale), peaks
