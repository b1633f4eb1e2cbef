"""What was released keeps working. Add to these lists and files, but never change them."""

import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

import fewvit
from helpers import ROOT, TINY_FLAGS, picture


def test_the_json_keys_are_pinned(index, photos, later, strangers, tmp_path, cli):
    def keys(*command):
        return cli(*command, "--json").records[0].keys()

    def these(text):
        return set(text.split())

    model, image = tmp_path / "reader", later / "a/00.png"
    training = [
        "episode-train",
        photos,
        "--out",
        model,
        "--head",
        "multidigit",
        "--episodes",
        1,
        *TINY_FLAGS,
    ]
    assert keys(*training) >= these("model episodes seconds before after verdict gain_interval")
    assert keys("predict", model, image) == these("path label confidence top")
    assert keys("predict", index.path, image) == these("path label confidence top unknown nearest")
    assert keys("index", "calibrate", index.path, later) >= these(
        "kind images keep coverage threshold"
    )
    assert "shortlist" in keys("predict", index.path, image)
    assert index.predict(image).to_json()["top"][0].keys() == {"label", "probability"}
    common = these(
        "images accuracy interval balanced_accuracy top5_accuracy calibration_error recall"
    )
    common |= these("confused missing_labels unreadable warnings")
    assert keys("evaluate", model, later) >= common | these(
        "character_accuracy position_accuracy accuracy_by_character character_counts"
    )
    assert keys("evaluate", index.path, later, "--unknown", strangers) >= common | these(
        "known_kept coverage shortlist_size unknown_images unknown_rejected auroc"
    )
    assert keys("episode-eval", photos, "--episodes", 2, *TINY_FLAGS) >= these(
        "head accuracy interval difference difference_interval title options transductive prepared "
        "model backbone settings weights_hash scores warnings ways shots queries episodes seed "
        "imbalance mean_queries data_hash version"
    )
    assert keys("index", "info", index.path) >= these(
        "classes images head backbone precision precision_reason approximate edits_since_refit "
        "calibration format estimate why_no_estimate extra_views names_weight tuning "
        "why_uncalibrated keep_photos data scoring"
    )
    assert keys("index", "list", index.path) >= these("id label path group")
    assert keys("index", "sync", index.path, photos) >= these(
        "added moved removed updated stale renamed plan"
    )
    assert keys("index", "extract", index.path, "--out", tmp_path / "out") >= these("images out")
    assert keys("review", index.path, image) >= these("paths positions suggestion confidence")
    assert keys("heads", "list") >= these("name provider summary options error")
    assert keys("check", photos) >= these("images classes labels ok unreadable warnings")
    assert keys("recipes") >= these("name head description")


@pytest.mark.parametrize(
    "folder", sorted((ROOT / "tests/formats").glob("*/")), ids=lambda f: f.name
)
def test_released_files_open_whole_and_answer_as_they_did(folder, tmp_path):
    folder = shutil.copytree(folder, tmp_path / "copy")
    expected = json.loads((folder / "answers.json").read_text())
    images = list(np.array(expected["images"], dtype="uint8"))

    def require_same(source, key):
        for answer, then in zip(source.predict_many(images), expected[key], strict=True):
            now = answer.to_json()
            assert dict(answer.top) == pytest.approx(
                {c["label"]: c["probability"] for c in then["top"]}, abs=1e-3
            )
            assert all(
                now[k] == then[k]
                for k in then.keys() & {"label", "unknown", "nearest", "shortlist"}
            )

    require_same(fewvit.Model.load(folder / "model", device="cpu"), "model")
    for name in ("index", "compressed"):
        index = fewvit.Index(folder / f"{name}.fv", device="cpu")
        require_same(index, name)
        assert index.info()["classes"] == expected[f"{name} classes"]
        assert index.info()["approximate"] == (name == "compressed")
        index.add("extra", images[0])
        index.remove("extra")
        require_same(index, name)
        explained = fewvit.explain(index, images[0], tmp_path / f"{name}.png")
        assert explained.label == expected[name][0]["label"]


def rows(path, *queries):
    with closing(sqlite3.connect(path)) as database:
        return [database.execute(query).fetchall() for query in queries]


@pytest.mark.parametrize("name", ["index.fv", "compressed.fv"])
def test_format_1_is_changed_only_by_a_real_edit_which_keeps_it_whole(name, tmp_path):
    old = ROOT / "tests/formats/1" / name
    index, image = fewvit.Index(shutil.copy(old, tmp_path / name)), picture("a")
    info, answer = index.info(), index.predict(image)
    label = answer.label
    fewvit.evaluate(index, {label: image}, report=tmp_path / "report.html")
    fewvit.explain(index, image, tmp_path / "why.png")
    fewvit.export(index, tmp_path / "exported")
    index.rename(label, label)
    with pytest.raises(fewvit.FewvitError, match="no class"):
        index.remove("absent")
    assert info["format"] == 1 and index.path.read_bytes() == old.read_bytes()

    index.rename(label, "for a moment")
    index.rename("for a moment", label)
    assert index.info() == info | {"format": 2} and index.predict(image) == answer
    alike = (
        "SELECT id, label FROM classes ORDER BY id",
        "SELECT class, hash, embedding FROM probes ORDER BY hash",
        "SELECT id, class, vector, bias FROM refs WHERE class NOTNULL ORDER BY id",
        "SELECT * FROM blobs WHERE name NOT LIKE '%.json' ORDER BY name",
    )
    photos = "SELECT id, class, hash, path, embedding, {} FROM {} ORDER BY id"
    assert rows(old, *alike, photos.format("thumbnail", "images")) == rows(
        index.path, *alike, photos.format("data", "photos LEFT JOIN pictures USING (hash)")
    )


def test_a_saved_history_and_kept_photos_still_serve(tmp_path):
    """The states run from the file as it was saved back to its build."""
    folder = ROOT / "tests/formats/2"
    states = json.loads((folder / "lived-in.json").read_text())
    index = fewvit.Index(shutil.copy(folder / "lived-in.fv", tmp_path))
    for number, state in enumerate(states):
        if number:
            index.undo()
        info = index.info()
        assert [index.list(), info["data"], info["calibration"]["kind"]] == state
    index.rebuild()
    assert index.list() == states[-1][0]


@pytest.mark.parametrize("head", ["relation", "frn", "tim"])
def test_a_saved_score_still_answers_and_fits_again(head, tmp_path):
    folder = ROOT / "tests/formats/2"
    expected = json.loads((folder / "scored.json").read_text())[head]
    index = fewvit.Index(shutil.copy(folder / f"scored-{head}.fv", tmp_path))
    images = [picture(label, 9) for label in "abc"]
    for _ in range(2):
        answers = index.predict_many(images, together=head == "tim")
        assert [dict(a.top) for a in answers] == [pytest.approx(e, abs=1e-3) for e in expected]
        index.refit()
