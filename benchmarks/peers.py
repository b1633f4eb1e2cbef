"""Images a second beside other runtimes, on the same weights and cores: python benchmarks/peers.py

Every side gets decoded pixels. A peer is tried both ways: one image on each thread, and batches
on all threads. It runs timm's own graph and fewvit's streamlined one, and its best way counts.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch

from common import GROCERY, main, show
from fewvit.building.recipe import Recipe
from fewvit.building.recogniser import Recogniser
from fewvit.datasets.examples import Example
from fewvit.encoders.onnx_runtime import load_onnxruntime, open_session
from fewvit.networks.model import Model
from fewvit.networks.network import Network
from fewvit.networks.pairing import pair
from fewvit.tensors import trace
from fewvit.threads import cores, in_threads

ROUNDS = int(os.environ.get("ROUNDS", 3))
IMAGES, BATCH = 32, 8
HAS_BF16 = torch.cpu.get_capabilities().get("avx512_bf16", False)

Embed = Callable[[np.ndarray], Any]  # Takes all the images.
Ways = Iterator[tuple[str, Embed]]


class Timm(torch.nn.Module):
    """timm's own forward pass."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.backbone = model.backbone

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.backbone.network(self.backbone.normalize(pixels))


def one_on_each_thread(run: Callable[[np.ndarray], Any]) -> Embed:
    return lambda images: list(in_threads(run, images[:, None]))


def in_batches(run: Callable[[np.ndarray], Any]) -> Embed:
    return lambda images: [run(batch) for batch in np.split(images, len(images) // BATCH)]


def timm_ways(network: Timm) -> Ways:
    for precision in ("fp32", "bf16")[: 1 + HAS_BF16]:

        @torch.inference_mode()
        def run(pixels: np.ndarray, half: bool = precision == "bf16") -> Any:
            with torch.autocast("cpu", enabled=half):
                return network(torch.from_numpy(pixels))

        yield f"timm {precision}", in_batches(run)


def _run(session: Any, pixels: np.ndarray) -> Any:
    return session.run(None, {"pixels": pixels})


def onnx_runtime_ways(single: list[bytes], batched: bytes) -> Ways:
    for graph in single:
        yield "ONNX Runtime fp32", one_on_each_thread(partial(_run, open_session(graph)))
    runtime = load_onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = cores()
    session = runtime.InferenceSession(batched, options)
    yield "ONNX Runtime fp32", in_batches(partial(_run, session))


def openvino_ways(single: list[bytes], batched: bytes) -> Ways:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # Or importing reports it.
    import openvino

    core = openvino.Core()
    for name, hint in (("fp32", "f32"), ("bf16", "bf16"))[: 1 + HAS_BF16]:
        config = {"INFERENCE_PRECISION_HINT": hint, "INFERENCE_NUM_THREADS": cores()}
        for graph in single:
            streams = config | {"NUM_STREAMS": cores()}
            queue = openvino.AsyncInferQueue(
                core.compile_model(core.read_model(graph), "CPU", streams)
            )

            def embed(images: np.ndarray, queue: Any = queue) -> None:
                for pixels in images:
                    queue.start_async([pixels[None]])
                queue.wait_all()

            yield f"OpenVINO {name}", embed
        yield (
            f"OpenVINO {name}",
            in_batches(core.compile_model(core.read_model(batched), "CPU", config)),
        )


def rate(embed: Embed, images: np.ndarray) -> float:
    began = time.perf_counter()
    embed(images)
    return len(images) / (time.perf_counter() - began)


def compare(**options: Any) -> None:
    photos = sorted(GROCERY.glob("train/*/*/01.jpg"))
    examples = [Example(photo, "") for photo in photos]
    model, _ = pair(None, None, options, "cpu")
    ensemble = Recogniser(Recipe(model, device="cpu"), examples).ensemble
    ours = one_on_each_thread(ensemble.engines["main"].run)
    preprocess, network = model.preprocess, Timm(model)
    images = np.stack([preprocess.pixels(preprocess.open(photo)) for photo in photos[:IMAGES]])
    plain, batched = (
        trace(network, {"pixels": torch.from_numpy(images[:count])}, ["embedding"])
        for count in (1, BATCH)
    )
    single = [plain, Network(model).compiler(["embedding"]).graph()]
    best: dict[str, tuple[float, float]] = {}  # fewvit's ratio to each peer, and the peer's rate.
    own_rates = []
    for ways in (
        timm_ways(network),
        onnx_runtime_ways(single, batched),
        openvino_ways(single, batched),
    ):
        for name, theirs in ways:
            theirs(images[:BATCH])
            pairs = [(rate(theirs, images), rate(ours, images)) for _ in range(ROUNDS)]
            found = median(b / a for a, b in pairs), median(a for a, _ in pairs)
            best[name] = min(found, best.get(name, found))
            own_rates += [b for _, b in pairs]
    backbone = model.settings.backbone
    for name, (ratio, theirs_a_second) in best.items():
        show(f"{backbone}, {name}", images_a_second=theirs_a_second, fewvit_times_as_fast=ratio)
    show(f"{backbone}, fewvit", images_a_second=median(own_rates), why=ensemble.encoders[0].reason)


def dinov2() -> None:
    compare()


def siglip() -> None:
    compare(backbone="google/siglip2-base-patch16-224", texture=0.5)


if __name__ == "__main__":
    main(dinov2, siglip)
