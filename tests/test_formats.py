"""What a release saved opens whole. Add to tests/formats, but never change what is there."""

import json
import shutil

import huggingface_hub
import pytest

import fewvit
from helpers import ROOT, picture

FORMATS = ROOT / "tests/formats"
QUERIES = [picture(label, 99) for label in "abcdwx"]
LIVED_IN = ["named", "tuned-beside", "tuned-shared"]


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    """Some of the indexes name a tiny SigLIP on the hub."""
    repository, revision = tmp_path / "hub/models--tests--tiny-siglip", "1" * 40
    shutil.copytree(FORMATS / "2/siglip", repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def require_answers(source, images, expected, within=1e-3):
    for answer, then in zip(source.predict_many(images), expected, strict=True):
        top = {each["label"]: each["probability"] for each in then["top"]}
        assert dict(answer.top) == pytest.approx(top, abs=within)
        keys = then.keys() & {"label", "unknown", "nearest", "shortlist", "data"}
        assert {key: answer.to_json()[key] for key in keys} == {key: then[key] for key in keys}


def require_state(index, state):
    assert index.list() == state["photos"]
    waiting = [zip(group["ids"], group["paths"], strict=True) for group in index.inbox()]
    assert sorted(list(pair) for pairs in waiting for pair in pairs) == state["inbox"]
    assert index.status()["last_edit"] == state["last_edit"]
    info = index.info()
    for key in ("classes", "data", "head", "backbone", "precision", "extra_views", "tuning"):
        assert info[key] == state["info"][key]
    pairs = [(info["calibration"][key], then) for key, then in state["info"]["calibration"].items()]
    for now, then in [*pairs, (info["names_weight"], state["info"]["names_weight"])]:
        assert now == (pytest.approx(then, rel=1e-2) if isinstance(then, float) else then)
    require_answers(index, QUERIES, state["answers"], within=0.01)


def lived_in(name, folder):
    """Return a copy of the index, and its states from the saved one back to its build."""
    states = json.loads((FORMATS / f"2/{name}.json").read_text())
    return fewvit.Index(shutil.copy(FORMATS / f"2/{name}.fv", folder), device="cpu"), states


@pytest.mark.parametrize("name", LIVED_IN)
def test_every_saved_edit_can_be_undone(name, tmp_path):
    index, (saved, *earlier) = lived_in(name, tmp_path)
    require_state(index, saved)
    assert index.path.read_bytes() == (FORMATS / f"2/{name}.fv").read_bytes()
    for state in earlier:
        index.undo()
        require_state(index, state)


@pytest.mark.parametrize("name", LIVED_IN)
def test_a_saved_index_takes_a_new_class(name, tmp_path):
    index, (saved, *_) = lived_in(name, tmp_path)
    index.add("new", [picture("new", number) for number in range(3)])
    assert index.predict(picture("new", 9)).label == "new"
    index.undo()
    require_state(index, saved)
