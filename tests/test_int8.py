"""int8 graphs, and the smoothing that prepares for them."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from fewvit.encoders import onnx_runtime, precision
from fewvit.encoders.onnx_runtime import open_session
from fewvit.encoders.quantization import SCHEMES, quantize
from fewvit.images.resizing import Preprocess
from fewvit.networks.sources import create_backbone
from fewvit.options import Size
from fewvit.settings import resolve
from fewvit.tensors import trace
from helpers import TINY, picture


def error(graph, inputs, expected):
    (found,) = open_session(graph).run(None, {"pixels": inputs.numpy()})
    return np.linalg.norm(found - expected.numpy(), axis=-1) / expected.norm(dim=-1).numpy()


@pytest.mark.parametrize("shape", [(1, 9, 48), (1, 3, 3, 48), (1, 1, 48)])
@pytest.mark.parametrize("scheme", SCHEMES)
@torch.no_grad()
def test_every_scheme_is_near_fp32_and_is_plain_onnx(scheme, shape):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(48, 96), nn.GELU(), nn.Linear(96, 96), nn.Linear(96, 20))
    inputs = torch.randn(shape)
    exact = trace(layers, {"pixels": inputs}, ["embedding"])
    small = quantize(exact, scheme)
    onnx.checker.check_model(onnx.load_from_string(small), full_check=True)
    assert len(small) < 0.6 * len(exact) and 0 < error(small, inputs, layers(inputs)).max() < 0.03


@torch.no_grad()
def test_one_huge_token_does_not_drown_the_others():
    torch.manual_seed(0)
    layers, inputs = nn.Sequential(nn.GELU(), nn.Linear(64, 32, bias=False)), torch.randn(1, 9, 64)
    inputs[0, 0, 0] = 2000
    exact = trace(layers, {"pixels": inputs}, ["embedding"])
    plain, careful = (error(quantize(exact, s), inputs, layers(inputs)) for s in SCHEMES[:2])
    assert plain.max() > 0.5 and careful.max() < 0.02


class ClassToken(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone

    def forward(self, pixels):
        return self.backbone(pixels).cls


@torch.no_grad()
def test_smoothing_changes_no_output_and_rescues_int8_from_a_huge_channel():
    backbone = create_backbone(resolve(TINY, {"depth": 3}))
    for block in backbone.network.blocks:
        for norm, reader in ((block.norm1, block.attn.qkv), (block.norm2, block.mlp.fc1)):
            norm.weight[0] *= 100
            reader.weight[:, 0] /= 100
    model, pixels = (
        ClassToken(backbone),
        torch.tensor(np.array(picture("a").resize((16, 16)))[None]),
    )
    expected, errors = model(pixels), []
    for prepare in (lambda _: None, backbone.streamline):
        prepare(Size(16, 16))
        torch.testing.assert_close(model(pixels), expected, atol=1e-4, rtol=0)
        graph = quantize(trace(model, {"pixels": pixels}, ["embedding"]), SCHEMES[0])
        errors.append(error(graph, pixels, expected).item())
    assert errors[1] < errors[0] / 5


@pytest.mark.parametrize(
    ("noises", "graph", "chosen"),
    [
        ((0.01, 0, 0), b"0", "int8"),
        ((0.9, 0.01, 0), b"1", "int8"),
        ((0.9, 0.2, 0.01), b"2", "int8"),
        ((0.9, 0.2, 0.1), b"fp32", "bf16"),
        ((0.9, 0.8, 0.7), b"fp32", "fp32"),
    ],
)
def test_auto_takes_the_least_precision_that_agrees(noises, graph, chosen, tmp_path, monkeypatch):
    def run(graph, _):
        return [np.eye(3) + (0 if graph == b"fp32" else (noises[int(graph)] / 3) ** 0.5)]

    monkeypatch.setenv("FEWVIT_CACHE", str(tmp_path))
    monkeypatch.setattr(precision, "_run", run)
    monkeypatch.setattr(precision, "quantize", lambda _, s: b"%d" % SCHEMES.index(s))
    compiler = precision.Compiler("x", Preprocess(Size(8, 8), "stretch"), 10**8, lambda: b"fp32")
    assert compiler.choose("auto", [picture(name) for name in "abc"])[:2] == (graph, chosen)


def test_a_network_of_convolutions_stays_in_fp32(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWVIT_CACHE", str(tmp_path))
    graph = trace(nn.Conv2d(512, 512, 3), {"pixels": torch.ones(1, 512, 3, 3)}, ["embedding"])
    size = 9 * 512**2
    compiler = precision.Compiler("x", Preprocess(Size(8, 8), "stretch"), size, lambda: graph)
    assert compiler.choose("auto", [])[1:] == ("fp32", "too few of its layers are linear for int8")


def test_the_overflow_probe_is_the_graph_that_it_claims_to_be():
    (node,) = onnx.load_from_string(onnx_runtime.BYTE_PRODUCT).graph.node
    assert (node.op_type, node.input, node.output) == ("MatMulInteger", ["a", "b"], ["c"])


@torch.no_grad()
def test_the_largest_int8_products_do_not_overflow():
    layer, inputs = nn.Linear(64, 16, bias=False), torch.ones(1, 8, 64)
    layer.weight.fill_(1)
    graph = quantize(trace(layer, {"pixels": inputs}, ["embedding"]), SCHEMES[0])
    assert error(graph, inputs, layer(inputs)).max() < 1e-4


@torch.no_grad()
def test_a_weight_that_only_a_branch_reads_is_kept():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.extra = nn.Linear(8, 8), nn.Parameter(torch.rand(8))

        def forward(self, inputs):
            state = self.first(inputs)
            return state * self.extra if bool(inputs.sum() > 0) else state

    with warnings.catch_warnings(action="ignore"):
        module, inputs = torch.jit.script(Branching()), torch.rand(1, 3, 8)
    graph = quantize(trace(module, {"pixels": inputs}, ["embedding"]), SCHEMES[0])
    assert error(graph, inputs, module(inputs)).max() < 0.05
