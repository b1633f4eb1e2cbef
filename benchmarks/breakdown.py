"""Where one image's time goes in OpenVINO, on one core: python benchmarks/breakdown.py"""

from collections import Counter
from typing import Any

import numpy as np
import onnx
import torch

from common import GROCERY, indexed, show, show_cpu
from fewvit.encoders.lowering import lowered
from fewvit.encoders.open_vino import library, this_cpu
from fewvit.encoders.quantization import SCHEMES, Linear, layers_of, quantize
from fewvit.images.drawings import drawing
from fewvit.store.connection import reading
from fewvit.tensors import trace

RUNS = 30
SIDE = 1024  # Of the matrices that show the most that this CPU can do.


def profile(graph: bytes, pixels: np.ndarray) -> Counter[str]:
    """Return the microseconds of each kind of work."""
    (_, core, _), cpu = library(), this_cpu()
    settings = {"INFERENCE_PRECISION_HINT": cpu.floats.replace("fp32", "f32"), "PERF_COUNT": True}
    model = core.read_model(lowered(graph, cpu.overflows))
    compiled = core.compile_model(model, "CPU", settings | {"INFERENCE_NUM_THREADS": 1})
    request, spent = compiled.create_infer_request(), Counter[str]()
    for _ in range(RUNS):
        request.infer([pixels])
    for operation in compiled.get_runtime_model().get_ordered_ops():
        facts = {key: value.astype(str) for key, value in operation.get_rt_info().items()}
        if facts["execTimeMcs"].isdecimal() and not _is_constant(operation):
            spent[_kind(facts)] += int(facts["execTimeMcs"])
    return spent


def _is_constant(operation: Any) -> bool:
    """Weights are rearranged once, as the model loads."""
    sources = [value.node for value in operation.input_values()]
    return all(each.get_rt_info()["layerType"].astype(str) == "Const" for each in sources)


def _kind(facts: dict[str, str]) -> str:
    if facts["layerType"] in ("FullyConnected", "Convolution"):
        return "linear layers" if "8" in facts["primitiveType"] else "patches and float layers"
    names = facts["originalLayersNames"]
    return "attention" if "Softmax" in names else "GELU" if "Gelu" in names else "norms and scaling"


def products_in(graph: bytes) -> int:
    """Count the multiplications of a graph's int8 layers."""
    model = onnx.load_from_string(graph)
    network = library().core.read_model(lowered(graph, overflows=False))
    shapes = {n: o.shape for op in network.get_ops() for o in op.outputs() for n in o.names}
    layers = (each for each in layers_of(model.graph) if isinstance(each, Linear))
    return sum(int(np.prod(shapes[each.output])) * len(each.whole) for each in layers)


def report(name: str, graph: bytes, pixels: np.ndarray) -> None:
    spent = profile(graph, pixels)
    rate = products_in(graph) / spent["linear layers"] / 1000
    milliseconds = {kind: each / 1000 for kind, each in spent.most_common()}
    show(name, billion_products_a_second=rate, **milliseconds)


def main() -> None:
    show_cpu()
    values = torch.randn(1, SIDE, SIDE)
    square = trace(torch.nn.Linear(SIDE, SIDE, bias=False), {"pixels": values}, ["embedding"])
    report("one large product", quantize(square, SCHEMES[0]), values.numpy())
    for recipe in ("fast", "accurate"):
        with reading(indexed(GROCERY / "train", "--shots", 1, "--recipe", recipe)) as reader:
            for encoder in reader.manifest.build.encoders:
                pixels = drawing(7, encoder.preprocess.size)[None]
                report(encoder.backbone, reader.blob(f"{encoder.name}/graph"), pixels)


if __name__ == "__main__":
    main()
