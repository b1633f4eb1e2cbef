"""OpenVINO, and the choice of engine. A tiny network stands in for a large one."""

import os
import shutil
import sys
from collections import Counter
from importlib.util import find_spec

import numpy as np
import onnx
import onnx.reference
import pytest
import torch
from torch import nn

import fewvit
from fewvit.encoders import compiled, engine, lowering, open_vino
from fewvit.encoders.engine import Graph, Runner
from fewvit.encoders.onnx_runtime import open_session
from fewvit.encoders.quantization import SCHEMES, Linear, layers_of, pair_sums, quantize
from fewvit.heads.registry import PLAIN
from fewvit.images.drawings import drawing
from fewvit.networks.model import untrained
from fewvit.networks.patches import patch_compiler
from fewvit.settings import resolve
from fewvit.store.connection import reading
from fewvit.tensors import trace
from helpers import TINY, picture, probabilities, process
from scenes import scene

pytestmark = pytest.mark.skipif(not find_spec("openvino"), reason="it needs OpenVINO")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it forks, or needs x86 Linux")

PHOTOS = [picture(name, number) for name in "abcdef" for number in (20, 21)]
OPENED = """if True:
    import sys, fewvit, numpy as np
    from fewvit.encoders import engine
    engine.SMALL_GRAPH = 0
    index = fewvit.Index(sys.argv[1])
    photos = list(np.random.default_rng(0).integers(256, size=(12, 16, 16, 3), dtype="u1"))
"""


@pytest.fixture(autouse=True)
def nothing_is_small(monkeypatch):
    monkeypatch.setattr(engine, "SMALL_GRAPH", 0)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWVIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/graphs"


@pytest.fixture(scope="module")
def elsewhere(photos, tmp_path_factory):
    """An int8 index, built as on a machine that has ONNX Runtime alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEWVIT_ENGINE", "onnxruntime")
        out = tmp_path_factory.mktemp("elsewhere") / "i.fv"
        return fewvit.Index.build(photos, out, precision="int8", device="cpu", **TINY).path


def distance(found, expected):
    return np.linalg.norm(found - np.asarray(expected)) / np.linalg.norm(expected)


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(47, 96), nn.GELU(), nn.Linear(96, 96), nn.Linear(96, 20))


@pytest.mark.parametrize("shape", [(1, 9, 47), (1, 3, 3, 47), (1, 47)])
@pytest.mark.parametrize("overflows", [False, True])
@pytest.mark.parametrize("scheme", SCHEMES)
@torch.no_grad()
def test_a_lowered_graph_is_plain_onnx_and_near_fp32(scheme, overflows, shape):
    network, inputs = layers(), torch.randn(shape)
    graph = quantize(trace(network, {"pixels": inputs}, ["embedding"]), scheme)
    lowered = onnx.load_from_string(lowering.lowered(graph, overflows))
    onnx.checker.check_model(lowered, full_check=True)
    assert not {"MatMulInteger", "Gelu"} & {node.op_type for node in lowered.graph.node}
    (found,) = onnx.reference.ReferenceEvaluator(lowered).run(None, {"pixels": inputs.numpy()})
    assert 0 < distance(found, network(inputs)) < 0.03


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_the_polynomial_is_gelu(approximate):
    values = torch.cat([torch.linspace(-6, 6, 2401), torch.tensor([-200.0, 2000])])
    gelu = nn.GELU(approximate)
    graph = lowering.lowered(trace(gelu, {"x": values}, ["y"]), overflows=False)
    (found,) = open_session(graph).run(None, {"x": values.numpy()})
    np.testing.assert_allclose(found, gelu(values), atol=1.1e-3, rtol=1e-5)


@torch.no_grad()
def test_no_two_neighbouring_weights_can_overflow_three_quarters_of_a_byte():
    network, inputs = layers(), torch.ones(1, 4, 47)
    network[0].weight[:8] = 1
    graph = onnx.load_from_string(quantize(trace(network, {"pixels": inputs}, ["y"]), SCHEMES[1]))
    found = [layer for layer in layers_of(graph.graph) if isinstance(layer, Linear)]
    for layer, linear in zip(found, (network[0], network[2], network[3]), strict=True):
        pairs = (
            layer.whole[: len(layer.whole) // 2 * 2].astype(int).reshape(-1, 2, len(layer.steps))
        )
        assert np.array_equal(pair_sums(layer.whole), np.abs(pairs.sum(1)).max(0))
        assert 191 * pair_sums(layer.whole).max() < 2**15
        assert distance(layer.whole * layer.steps, linear.weight.T) < 0.01


def test_the_machine_that_answers_chooses_the_engine(elsewhere, later, cli, monkeypatch):
    index = fewvit.Index(elsewhere)
    info, ours = index.info(), probabilities(index, later)
    assert info["engine"] == info["engines"]["main"]["engine"] == "openvino"
    assert f"OpenVINO in {info['engines']['main']['precision']} ({info['engine_reason']})" in (
        cli("index", "info", elsewhere).stdout
    )
    monkeypatch.setenv("FEWVIT_ENGINE", "onnxruntime")
    index = fewvit.Index(elsewhere)
    assert index.info()["engine"] == "onnxruntime"
    assert 0 < np.abs(probabilities(index, later) - ours).mean() < 0.01
    monkeypatch.setenv("FEWVIT_ENGINE", "fastest")
    assert "FEWVIT_ENGINE is 'fastest'" in cli("index", "info", elsewhere, ok=False).output


@pytest.mark.parametrize(
    ("precision", "machine", "floats", "chosen"),
    [
        ("int8", "AMD64", "bf16", ("openvino", "int8 and bf16")),
        ("int8", "x86_64", "fp32", ("openvino", "int8 and fp32")),
        ("int8", "aarch64", "fp32", ("onnxruntime", "int8")),
        ("int8", "x86_64", None, ("onnxruntime", "int8")),
        ("bf16", "x86_64", "bf16", ("openvino", "bf16")),
        ("bf16", "x86_64", "fp32", ("onnxruntime", "fp32")),
        ("fp32", "x86_64", "bf16", ("onnxruntime", "fp32")),
    ],
)
def test_the_choice_goes_by_the_cpu_and_the_precision(
    precision, machine, floats, chosen, monkeypatch
):
    def this_cpu():
        if floats is None:
            raise ImportError("No module named 'openvino'")
        return open_vino.Cpu("", False, floats)

    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr(engine, "this_cpu", this_cpu)
    monkeypatch.setattr(engine, "CompiledGraph", lambda *_: compiled.Compilation([]))
    choice = Runner(Graph.of(b"graph", precision)).choice()
    assert choice[:2] == chosen and choice.reason


def test_an_answer_is_the_same_in_stages_as_whole_and_from_the_cache(elsewhere, own_cache):
    index = fewvit.Index(elsewhere)
    first = index.embed(PHOTOS[0])
    graph = index._live.runners(index._live.manifest().build)["main"]._compiled()
    assert len(graph._blobs) == compiled.STAGES
    together = index.embed([*PHOTOS, PHOTOS[0]])
    assert len(graph._blobs) == 1 and np.array_equal(first[0], together[-1])
    assert np.array_equal(fewvit.Index(elsewhere).embed(PHOTOS), together[:-1])


def test_a_cached_graph_is_not_compiled_again_and_a_damaged_one_is(
    elsewhere, own_cache, monkeypatch
):
    calls, real = Counter(), lowering.lowered
    monkeypatch.setattr(lowering, "lowered", lambda *given: calls.update([0]) or real(*given))
    expected = fewvit.Index(elsewhere).predict(PHOTOS[0])
    assert fewvit.Index(elsewhere).predict(PHOTOS[0]) == expected and calls[0] == 1
    (entry,) = own_cache.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9] + bytes(9))
    assert fewvit.Index(elsewhere).predict(PHOTOS[0]) == expected and calls[0] == 2
    other = open_vino.this_cpu()._replace(instructions="another CPU's")
    monkeypatch.setattr(compiled, "this_cpu", lambda: other)
    assert fewvit.Index(elsewhere).predict(PHOTOS[0]) == expected and calls[0] == 3


def test_it_answers_without_a_cache_and_outlives_its_index(elsewhere, tmp_path, monkeypatch):
    expected = fewvit.Index(elsewhere).embed(PHOTOS)
    monkeypatch.setenv("FEWVIT_CACHE", str(elsewhere))  # A file.
    live = fewvit.Index(shutil.copy(elsewhere, tmp_path))._live
    ensemble = live.ensemble(live.manifest().build)
    list(ensemble.embed(PHOTOS[:1], keep=False))
    live.path.unlink()
    found = [image.vectors[0] for image in ensemble.embed(PHOTOS, keep=False)]
    assert np.array_equal(found, expected)


def test_a_graph_is_not_cached_under_the_hash_that_its_index_claims(elsewhere, own_cache):
    live = fewvit.Index(elsewhere)._live
    graph = Graph.of(live._graph(live.manifest().build, "main"), "int8")
    assert Runner(graph._replace(sha256="0" * 64)).choice().engine == "openvino"
    assert not own_cache.exists()


def test_a_graph_that_compiles_wrongly_runs_in_onnx_runtime(elsewhere, own_cache, monkeypatch):
    live = fewvit.Index(elsewhere)._live.as_exported()
    (expected,) = live.ensemble(live.manifest().build).embed(PHOTOS[:1], keep=False)
    monkeypatch.setattr(lowering, "GELU_TERMS", (1e4, 0))
    index = fewvit.Index(elsewhere)
    assert np.array_equal(index.embed(PHOTOS[0]), expected.vectors)
    assert index.info()["engine_reason"] == "OpenVINO cannot run this graph: it gives other numbers"


def test_engines_share_no_cached_embeddings(elsewhere, photos, own_cache):
    def vector(live):
        (image,) = live.ensemble(live.manifest().build).embed([photos / "a/00.png"])
        return image.vectors

    live = fewvit.Index(elsewhere)._live
    assert 0 < distance(vector(live), vector(live.as_exported())) < 0.05


def test_an_export_is_checked_in_the_engine_that_it_is_for(elsewhere, tmp_path):
    assert fewvit.export(elsewhere, tmp_path / "out")["largest_difference"] < 1e-3


def test_patches_agree_at_sizes_that_bf16_cannot_count():
    graph = patch_compiler(untrained(resolve(TINY), PLAIN)).graph(SCHEMES[1])
    runner, session = Runner(Graph.of(graph, "int8")), open_session(graph)
    for size in [(4, 4), (12, 1028), (1036, 8)]:
        pixels = drawing(7, size)[None]
        (found,), (expected,) = (
            runner.run(["patches"], pixels),
            session.run(None, {"pixels": pixels}),
        )
        assert found.shape == expected.shape and 0 < distance(found, expected) < 0.05


def test_a_finder_gives_the_same_boxes_in_either_engine(finder):
    with reading(finder.path) as reader:
        graph = Graph.of(reader.blob("finder/graph"), "fp32")
    wide = np.asarray(scene("abcabc" * 3, 30, places=(16, 3))[0])[None]
    runners = Runner(graph._replace(precision="int8")), Runner(graph)
    assert [runner.choice().engine for runner in runners] == ["openvino", "onnxruntime"]
    (ours, scores), (theirs, _) = (runner.run(["boxes", "scores"], wide) for runner in runners)
    best = ours[np.argsort(-scores)[:20]]
    assert np.median(np.abs(best[:, None] - theirs).max(2).min(1)) < 0.5


@torch.no_grad()
def test_what_follows_the_last_norm_of_a_graph_of_any_size_stays_in_fp32():
    class Coordinates(nn.Sequential):
        def forward(self, pixels):
            return super().forward(pixels.float())

    network = Coordinates(nn.Linear(3, 32), nn.LayerNorm(32), nn.Linear(32, 32), nn.ReLU())
    network.append(nn.Linear(32, 32, bias=False))[-1].weight.copy_(torch.eye(32))
    network[2].bias += 1001  # bf16 has only every fourth whole number there.
    pixels = torch.from_numpy(drawing(7, (8, 8))[None])
    graph = trace(network, {"pixels": pixels}, ["boxes"], {"pixels": {1: "rows", 2: "columns"}})
    runner = Runner(Graph.of(graph, "int8"))
    assert runner.choice().engine == "openvino"
    np.testing.assert_allclose(runner.run(["boxes"], pixels.numpy())[0], network(pixels), atol=0.1)


def test_a_cpu_whose_bf16_is_slow_keeps_to_fp32(own_cache, monkeypatch):
    slow = open_vino.this_cpu()._replace(floats="fp32")
    monkeypatch.setattr(compiled, "this_cpu", lambda: slow)
    graph = patch_compiler(untrained(resolve(TINY), PLAIN)).graph()
    monkeypatch.setattr(lowering, "lowered", lambda graph, _: graph)
    pixels = drawing(7, (16, 24))[None]
    (found,) = Runner(Graph.of(graph, "int8")).run(["patches"], pixels)
    assert 0 < distance(found, open_session(graph).run(None, {"pixels": pixels})[0]) < 1e-4


@linux_only
@pytest.mark.parametrize("cap", ["AVX2", "AVX512_CORE_VNNI"])
def test_older_instructions_give_the_same_answers(cap, elsewhere):
    script = f"""{OPENED}
    from fewvit.encoders.open_vino import this_cpu
    found = index.embed(photos)
    assert index.info()["engines"]["main"]["precision"] == "int8 and fp32"
    assert this_cpu().overflows or {cap != "AVX2"}
    engine.SMALL_GRAPH = 10**9
    expected = fewvit.Index(sys.argv[1]).embed(photos)
    print(np.linalg.norm(found - expected) / np.linalg.norm(expected))
    """
    capped = os.environ | {"ONEDNN_MAX_CPU_ISA": cap, "OV_CPU_MAX_ISA": cap}
    assert 0 < float(process(sys.executable, "-c", script, elsewhere, env=capped).stdout) < 0.03


@linux_only
def test_a_forked_process_answers_as_its_parent_does(elsewhere):
    script = f"""{OPENED}
    import os, signal
    expected = index.embed(photos)
    if not os.fork():
        signal.alarm(60)
        again = index.embed(photos), fewvit.Index(sys.argv[1]).embed(photos)
        sys.exit(not all(np.array_equal(each, expected) for each in again))
    print(os.wait()[1])
    """
    assert process(sys.executable, "-c", script, elsewhere).stdout == "0\n"


@linux_only
def test_no_engine_reports_to_its_maker(elsewhere, tmp_path):
    """Python's sockets are closed and watched. Either library would also leave an id at home."""
    script = f"""import os, sys
def closed(event, _):
    if event.startswith("socket."):
        os.write(1, event.encode())
        raise OSError("The network is closed.")
sys.addaudithook(closed)
{OPENED}
    index.embed(photos)
    assert {{"openvino", "onnxruntime"}} <= set(sys.modules)
    assert not [name for name in sys.modules if "telemetry" in name]
    """
    (home := tmp_path / "home").mkdir()
    bare = {"HOME": str(home), "FEWVIT_CACHE": str(tmp_path / "cache")}  # `CI` would silence them.
    assert process(sys.executable, "-c", script, elsewhere, env=bare).stdout == ""
    assert not list(home.iterdir())
