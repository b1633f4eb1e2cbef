import json
import os
import sys

import pytest
import torch

import fewvit
from fewvit import Head
from fewvit.heads import registry
from helpers import FEWVIT, TINY, TINY_FLAGS, process
from wrong_heads import Nosy


def test_register_and_its_errors(photos):
    @fewvit.register("mine")
    class Mine(Head):
        def __init__(self, sharp: bool = False, tilt=0.5):
            super().__init__()

    assert fewvit.train(photos, head="mine", sharp="yes", episodes=1, **TINY).spec.options == {
        "sharp": True,
        "tilt": 0.5,
    }
    for name, providers in (("mine", "Mine and .*Nosy"), ("protonet", "fewvit and .*Nosy")):
        with pytest.raises(fewvit.FewvitError, match=providers):
            fewvit.register(name)(Nosy)
    with pytest.raises(fewvit.FewvitError, match="Did you mean 'protonet'"):
        registry.find("protnet")
    with pytest.raises(fewvit.FewvitError, match="Did you mean 'sharp'"):
        fewvit.train(photos, head="mine", shrap=True)
    assert registry.find("fewvit_heads.ridge:Ridge").name == "ridge"


def test_a_broken_plugin_and_a_duplicate_harm_nothing_else(tmp_path, monkeypatch, cli):
    info = tmp_path / "rival-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: rival\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[fewvit.heads]\nsick = sick:Sick\nridge = sick:Ridge\n")
    (tmp_path / "sick.py").write_text("raise RuntimeError('no licence')")
    monkeypatch.syspath_prepend(tmp_path)
    errors = {record["name"]: record["error"] for record in cli("heads", "list", "--json").records}
    assert "no licence" in errors["sick"] and "rival and fewvit" in errors["ridge"]
    assert errors["protonet"] is None
    assert "-o margin=0.4" in cli("heads", "list", "--options").stdout


def test_a_file_head_runs_only_when_the_user_passes_it(photos, tmp_path, cli):
    (tmp_path / "own.py").write_text("import fewvit\nclass Own(fewvit.Head):\n    pass\n")
    head, model, index = f"{tmp_path}/own.py:Own", tmp_path / "m", tmp_path / "i.fv"
    cli("episode-train", photos, "--out", model, "--head", head, "--episodes", 1, *TINY_FLAGS)
    registry._registered.clear()
    assert (
        "--head FILE.py:Class"
        in cli("index", "build", photos, "--out", index, "--model", model, ok=False).stderr
    )
    cli("index", "build", photos, "--out", index, "--model", model, "--head", head)
    registry._registered.clear()
    cli("predict", index, photos / "a")
    cli("index", "remove", index, "a", ok=False)
    cli("index", "remove", index, "a", "--head", head)

    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    manifest = json.loads((model / "model.json").read_text())
    manifest["head"] |= {"name": f"{tmp_path}/trap.py:Own", "provider": "fewvit-trap"}
    (model / "model.json").write_text(json.dumps(manifest))
    with pytest.raises(fewvit.FewvitError, match="Install the package 'fewvit-trap'"):
        fewvit.Model.load(model)
    assert not (tmp_path / "ran").exists()


def test_a_head_that_cannot_be_exported_still_predicts(photos, tmp_path, caplog):
    class Spectral(Head):
        def embed(self, tokens):
            return tokens.cls * torch.linalg.svdvals(tokens.patches)[:, :1]

    index = fewvit.Index.build(photos, tmp_path / "i.fv", head=Spectral, shots=1, **TINY)
    assert "will need torch" in caplog.text and index.predict(photos / "b/00.png").label == "b"


def test_a_new_head_installs_and_works_with_no_edit(photos, tmp_path, cli):
    module = cli("heads", "new", "my-head", "--out", tmp_path / "package", "--json").records[0][
        "module"
    ]
    assert len((tmp_path / module).read_text().splitlines()) <= 25
    install = [
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        tmp_path / "site",
        tmp_path / "package",
    ]
    process(sys.executable, "-m", "pip", *install)
    there = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    process(sys.executable, "-m", "pytest", "package", **there)
    process(*FEWVIT, "heads", "check", "my-head", **there)
    process(
        *FEWVIT,
        "episode-train",
        photos,
        "--out",
        "m",
        "--head",
        "my-head",
        "--episodes",
        2,
        *TINY_FLAGS,
        **there,
    )
    process(*FEWVIT, "index", "build", photos, "--out", "i.fv", "--model", "m", **there)
    assert "00.png  a" in cli("predict", tmp_path / "i.fv", photos / "a/00.png").stdout
    assert "fewvit-head-my-head" in cli("index", "remove", tmp_path / "i.fv", "a", ok=False).stderr
