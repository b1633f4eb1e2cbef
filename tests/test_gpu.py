"""`make test-gpu` runs these and the GPU benchmark."""

import numpy as np
import pytest
import torch

import fewvit
from fewvit.building import tuning
from fewvit.networks.devices import choose_device
from fewvit.training import loop
from helpers import HEADS, TINY, probabilities
from parts import SPOT, overlaps, part
from scenes import QUICK, is_right, scene

pytestmark = pytest.mark.skipif(choose_device().type == "cpu", reason="there is no GPU")


@pytest.mark.parametrize("head", HEADS)
def test_a_head_trains_on_the_gpu_and_answers_alike_on_the_cpu(head, photos, later, tmp_path):
    model = fewvit.train(photos, tmp_path / "m", head=head, episodes=20, train_blocks=1, **TINY)
    assert next(model.parameters()).device.type != "cpu"
    fewvit.Index.build(photos, tmp_path / "i.fv", model=tmp_path / "m")
    on_gpu, on_cpu = (
        probabilities(fewvit.Index(tmp_path / "i.fv", device=d), later)
        for d in (str(choose_device()), "cpu")
    )
    assert np.abs(on_gpu - on_cpu).mean() < 0.03


@pytest.mark.parametrize("how", [{"chunk": 5}, {"compile": True}])
def test_chunks_and_compiling_change_no_update(how, photos):
    plain = TINY | {"episodes": 2, "optimizer": "sgd", "amp": False, "val_share": 0}
    first, second = (fewvit.train(photos, **plain | extra).state_dict() for extra in ({}, how))
    torch.testing.assert_close(first, second, atol=1e-4, rtol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs CUDA")
@pytest.mark.parametrize("head", ["protonet", "matching"])
def test_an_update_never_waits_for_the_device(head, photos, monkeypatch):
    update = loop.Loop._update

    def watched(self, progress):
        torch.cuda.set_sync_debug_mode("error" if self.run.episode else "default")
        try:
            update(self, progress)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(loop.Loop, "_update", watched)
    assert fewvit.train(photos, head=head, episodes=4, **TINY).summary["episodes"] == 4


def test_the_accurate_recipe_builds_on_the_gpu_and_is_edited_on_the_cpu(
    siglip, photos, later, tmp_path
):
    def build(name, device):
        how = siglip | {"recipe": "accurate", "names": True, "device": device}
        return fewvit.Index.build(photos, tmp_path / name, **how)

    on_gpu, on_cpu = build("gpu.fv", str(choose_device())), build("cpu.fv", "cpu")
    edited = fewvit.Index(on_gpu.path, device="cpu")
    edited.remove("a")
    edited.add("a", photos / "a")
    for index in (on_gpu, edited):
        assert np.abs(probabilities(index, later) - probabilities(on_cpu, later)).mean() < 0.03
    assert fewvit.explain(on_gpu, later / "b/00.png", tmp_path / "why.png").label


def test_it_tunes_on_the_gpu_and_answers_alike_on_the_cpu(photos, later, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "best_of", lambda mixes: mixes[-1])
    on_gpu = fewvit.Index.build(photos, tmp_path / "i.fv", tune=True, train_blocks=1, **TINY)
    on_cpu = fewvit.Index(on_gpu.path, device="cpu")
    assert on_gpu.info()["tuning"]["photos"]
    assert np.abs(probabilities(on_gpu, later) - probabilities(on_cpu, later)).mean() < 0.03


def test_siglip_trains_and_is_evaluated_on_the_gpu(siglip, photos):
    model = fewvit.train(photos, recipe="accurate", episodes=10, train_blocks=1, **siglip)
    assert fewvit.episode_eval(photos, model=model, episodes=20)[0]["accuracy"] > 0.5


def test_an_idle_option_is_noticed_although_the_gpus_sums_vary(photos, tmp_path):
    model = fewvit.train(photos, head="matching", episodes=1, **TINY)
    with pytest.raises(fewvit.FewvitError, match="only to training"):
        fewvit.Index.build(photos, tmp_path / "i.fv", model=model, scale=5)


def test_a_finder_learns_on_the_gpu_and_finds_on_the_cpu(boxed, tmp_path):
    fewvit.Index.build(boxed, tmp_path / "i.fv", **QUICK | {"finder_steps": 300})
    canvas, objects = scene("abcc", 101)
    assert is_right(fewvit.Index(tmp_path / "i.fv", device="cpu").detect(canvas), objects)


def test_an_index_built_on_the_gpu_inspects(tmp_path):
    index = fewvit.Index.build({"good": [part(n) for n in range(8)]}, tmp_path / "i.fv", **TINY)
    answer = index.predict(part(100, spot=SPOT))
    assert answer.unknown and overlaps(answer.worst_box, SPOT)


@pytest.mark.parametrize(
    "how",
    [
        {"recipe": "protonet-paper", "ways": 6},
        {"recipe": "matching-paper", "ways": 6, "context": True},
        TINY | {"head": "transfg"},
    ],
    ids=["protonet", "matching", "transfg"],
)
def test_a_papers_method_trains_and_sweeps_as_on_the_cpu(how, photos, strangers):
    model = fewvit.train(photos, episodes=10, **how)
    sweep = {"shots": "1,2", "episodes": 20, "turns": True}
    on_gpu = fewvit.episode_eval(strangers, model=model, **sweep)
    on_cpu = fewvit.episode_eval(strangers, model=model, device="cpu", **sweep)
    for found, expected in zip(on_gpu, on_cpu, strict=True):
        assert found["accuracy"] == pytest.approx(expected["accuracy"], abs=0.1)
