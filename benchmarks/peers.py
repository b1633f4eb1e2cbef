"""Images a second beside other runtimes, with the same weights and cores.

    python benchmarks/peers.py [PART...]

Each peer tries its stock settings on each network, on timm's graph and on fewvit's streamlined one.
The fastest that is exact enough then takes turns with fewvit, for ROUNDS rounds.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch

import fewvit as api
from common import GROCERY, WORK, main, run, show, show_cpu
from fewvit.arrays import unit
from fewvit.encoders.ensemble import THREADS_A_CORE
from fewvit.encoders.onnx_runtime import load_onnxruntime, open_session
from fewvit.encoders.open_vino import library, this_cpu
from fewvit.encoders.precision import MOST_NOISE, noise_of
from fewvit.networks.model import Model, unpack
from fewvit.networks.network import Network
from fewvit.store.connection import reading
from fewvit.tensors import trace
from fewvit.threads import batches_in_threads, cores

ROUNDS = int(os.environ.get("ROUNDS", 5))
IMAGES, BATCH, FOLDER = 48, 8, 200
CAPS = ("AVX512_CORE_VNNI", "AVX2")
CAP = os.environ.get("ONEDNN_MAX_CPU_ISA")

Embed = Callable[[np.ndarray], np.ndarray]  # Takes all the images.
Ways = Iterator[tuple[str, Embed]]


class Timm(torch.nn.Module):
    """timm's own forward pass."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.backbone = model.backbone

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.backbone.network(self.backbone.normalize(pixels))


class Forms(NamedTuple):
    """One network, in each form that a peer may take."""

    module: Timm
    single: list[bytes]  # timm's graph for one image, and fewvit's.
    batched: bytes


def one_on_each_thread(run: Callable[[np.ndarray], Any], per_core: float = 1) -> Embed:
    def embed(images: np.ndarray) -> np.ndarray:
        batches = batches_in_threads(run, images[:, None], per_core=per_core)
        return np.concatenate([outputs[0] for batch in batches for outputs in batch])

    return embed


def in_batches(run: Callable[[np.ndarray], Any]) -> Embed:
    return lambda images: np.concatenate(
        [run(batch)[0] for batch in np.split(images, len(images) // BATCH)]
    )


def floats() -> list[str]:
    return ["fp32", "bf16"] if "BF16" in this_cpu().instructions else ["fp32"]


def timm_ways(forms: Forms) -> Ways:
    @torch.no_grad()
    def run(module: Any, precision: str, pixels: np.ndarray) -> Any:
        with torch.autocast("cpu", enabled=precision == "bf16"):
            return [module(torch.from_numpy(pixels)).float().numpy()]

    for precision in floats():
        yield f"{precision}, eager", in_batches(partial(run, forms.module, precision))
    compiled, precision = torch.compile(forms.module, options={"freezing": True}), this_cpu().floats
    yield f"{precision}, compiled", in_batches(partial(run, compiled, precision))


def _run(session: Any, pixels: np.ndarray) -> Any:
    return session.run(None, {"pixels": pixels})


def onnx_runtime_ways(forms: Forms) -> Ways:
    runtime = load_onnxruntime()
    from onnxruntime.quantization import quantize_dynamic

    for graph in forms.single:
        yield "fp32, an image a thread", one_on_each_thread(partial(_run, open_session(graph)))
    options = runtime.SessionOptions()
    options.intra_op_num_threads = cores()
    session = runtime.InferenceSession(forms.batched, options)
    yield "fp32, batches", in_batches(partial(_run, session))
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(forms.single[0])
        quantize_dynamic(path, path, op_types_to_quantize=["MatMul"], per_channel=True)
        session = open_session(path.read_bytes())
    yield "its own int8, an image a thread", one_on_each_thread(partial(_run, session))


def _queued(queue: Any, images: np.ndarray) -> np.ndarray:
    found = {}
    queue.set_callback(
        lambda request, n: found.update({n: request.get_output_tensor().data.copy()})
    )
    for number, pixels in enumerate(images):
        queue.start_async([pixels[None]], number)
    queue.wait_all()
    return np.concatenate([found[number] for number in sorted(found)])


def openvino_ways(forms: Forms) -> Ways:
    ov, core, _ = library()
    for precision in floats():
        hint = precision.replace("fp32", "f32")
        config = {"INFERENCE_PRECISION_HINT": hint, "INFERENCE_NUM_THREADS": cores()}
        for graph in forms.single:
            streams = core.compile_model(
                core.read_model(graph), "CPU", config | {"NUM_STREAMS": cores()}
            )
            yield (
                f"{precision}, streams",
                partial(_queued, ov.AsyncInferQueue(streams, 2 * cores())),
            )
        batches = core.compile_model(core.read_model(forms.batched), "CPU", config)
        yield f"{precision}, batches", in_batches(batches)


def seconds(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def fastest(label: str, ways: Ways, images: np.ndarray, exact: np.ndarray) -> tuple[str, Embed]:
    """A way must keep to the noise that fewvit allows itself."""
    best: tuple[float, str, Embed] | None = None
    for name, embed in ways:
        noise = noise_of(unit(embed(images)[:, : exact.shape[1]]), unit(exact))
        taken = min(seconds(partial(embed, images)) for _ in range(2))
        show(f"trying {label}, {name}", images_a_second=len(images) / taken, noise=noise)
        if noise <= MOST_NOISE and not (best and best[0] < taken):
            best = taken, name, embed
    assert best
    return best[1:]


def best_peers(model: Model, images: np.ndarray) -> dict[str, tuple[str, Embed]]:
    """Only OpenVINO obeys a cap throughout."""
    module, sample = Timm(model), images[: 2 * BATCH]
    plain, batched = (
        trace(module, {"pixels": torch.from_numpy(images[:count])}, ["embedding"])
        for count in (1, BATCH)
    )
    forms = Forms(module, [plain, Network(model).compiler(["embedding"]).graph()], batched)
    exact = one_on_each_thread(partial(_run, open_session(plain)))(sample)
    peers = {"OpenVINO": openvino_ways}
    peers |= {} if CAP else {"ONNX Runtime": onnx_runtime_ways, "timm": timm_ways}
    return {
        peer: fastest(f"{model.settings.backbone} in {peer}", ways(forms), sample, exact)
        for peer, ways in peers.items()
    }


def compare(recipe: str) -> None:
    show_cpu()
    index = api.Index.build(
        GROCERY / "train", WORK / "peers.fv", recipe=recipe, shots=1, force=True
    )
    ensemble, photos = index._live.ensemble(index._live.manifest().build), GROCERY / "test"
    folder, preprocess = (
        sorted(photos.rglob("*.jpg"))[::4][:FOLDER],
        ensemble.encoders[0].preprocess,
    )
    images = np.stack([preprocess.pixels(preprocess.open(photo)) for photo in folder[::4][:IMAGES]])
    with reading(index.path) as reader:
        saved = [reader.saved(encoder.name) for encoder in ensemble.encoders]
    peers = [best_peers(unpack(each), images) for each in saved]
    sides = {peer: [each[peer][1] for each in peers] for peer in peers[0]}
    sides["fewvit"] = [
        one_on_each_thread(engine.run, THREADS_A_CORE) for engine in ensemble.engines.values()
    ]

    def turns() -> dict[str, float]:
        rates = {
            side: len(images) / sum(seconds(partial(embed, images)) for embed in networks)
            for side, networks in sides.items()
        }
        return rates | {"predict": len(folder) / seconds(lambda: list(index.predict_many(folder)))}

    _, *rounds = (turns() for _ in range(1 + ROUNDS))
    for side in rounds[0]:
        figures: dict[str, Any] = {"images_a_second": median(each[side] for each in rounds)}
        if side in peers[0]:
            figures["settings"] = [each[side][0] for each in peers]
            for ours in ("fewvit", "predict"):
                figures[f"{ours}_times_as_fast"] = median(r[ours] / r[side] for r in rounds)
        show(f"{recipe}, {side}", **figures)
    show(f"{recipe}, engines", **index.info()["engines"])


def fast() -> None:
    compare("fast")


def accurate() -> None:
    compare("accurate")


def caps() -> None:
    """Both recipes again, on this CPU with its newer instructions forbidden."""
    for cap in CAPS:
        capped = {"ONEDNN_MAX_CPU_ISA": cap, "OV_CPU_MAX_ISA": cap, "ROUNDS": 3}
        print(
            run(sys.executable, __file__, "fast", "accurate", **capped).output, end="", flush=True
        )


if __name__ == "__main__":
    main(fast, accurate, caps)
