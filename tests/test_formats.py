"""What a release saved opens whole. Add to tests/formats, but never change what is there."""

import json
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import huggingface_hub.constants
import numpy as np
import pytest

import fewvit
from fewvit.store.schema import checksum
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
        keys = then.keys() & {"label", "unknown", "nearest", "shortlist"}
        assert answer.data == (None if answer.unknown else then.get("data"))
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


@pytest.mark.parametrize("folder", sorted((FORMATS).glob("*/")), ids=lambda f: f.name)
def test_released_files_open_whole_and_answer_as_they_did(folder, tmp_path):
    folder = shutil.copytree(folder, tmp_path / "copy")
    expected = json.loads((folder / "answers.json").read_text())
    images = list(np.array(expected["images"], dtype="uint8"))

    require_answers(fewvit.Model.load(folder / "model", device="cpu"), images, expected["model"])
    for name in ("index", "compressed"):
        index = fewvit.Index(folder / f"{name}.fv", device="cpu")
        require_answers(index, images, expected[name])
        assert index.info()["classes"] == expected[f"{name} classes"]
        assert index.info()["approximate"] == (name == "compressed")
        index.add("extra", images[0])
        index.remove("extra")
        require_answers(index, images, expected[name])
        explained = fewvit.explain(index, images[0], tmp_path / f"{name}.png")
        assert explained.label == expected[name][0]["label"]


def rows(path, *queries):
    with closing(sqlite3.connect(path)) as database:
        return [database.execute(query).fetchall() for query in queries]


@pytest.mark.parametrize("name", ["index.fv", "compressed.fv"])
def test_format_1_is_changed_only_by_a_real_edit_which_keeps_it_whole(name, tmp_path):
    old = FORMATS / "1" / name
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
    assert index.info() == info | {"format": 3} and index.predict(image) == answer
    alike = (
        "SELECT id, label FROM classes ORDER BY id",
        "SELECT id, class, vector, bias FROM refs WHERE class NOTNULL ORDER BY id",
        "SELECT part, sha256, data FROM blobs WHERE name NOT LIKE '%.json' ORDER BY sha256",
    )
    then = (
        "SELECT id, class, hash, path, embedding, thumbnail FROM images ORDER BY id",
        "SELECT class, hash, embedding FROM probes ORDER BY hash",
    )
    tables = """examples JOIN images USING (image) JOIN vectors ON example = id
        LEFT JOIN pictures USING (hash) WHERE role ="""
    now = (
        f"SELECT id, class, hash, path, vectors.data, pictures.data FROM {tables} 'enrolled' "
        "ORDER BY id",
        f"SELECT class, hash, vectors.data FROM {tables} 'calibration' ORDER BY hash",
    )
    assert rows(old, *alike, *then) == rows(index.path, *alike, *now)


def test_a_saved_history_and_kept_photos_still_serve(tmp_path):
    """The states run from the file as it was saved back to its build."""
    folder = FORMATS / "2"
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
    folder = FORMATS / "2"
    expected = json.loads((folder / "scored.json").read_text())[head]
    index = fewvit.Index(shutil.copy(folder / f"scored-{head}.fv", tmp_path))
    images = [picture(label, 9) for label in "abc"]
    for _ in range(2):
        answers = index.predict_many(images, together=head == "tim")
        assert [dict(a.top) for a in answers] == [pytest.approx(e, abs=1e-3) for e in expected]
        index.refit()


@pytest.mark.parametrize("name", LIVED_IN)
def test_a_saved_model_is_rebuilt_exported_and_tuned_again(name, tmp_path, monkeypatch):
    index, (saved, *_) = lived_in(name, tmp_path)
    assert fewvit.export(index, tmp_path / "exported")["largest_difference"] < 1e-3
    index.rebuild()
    assert index.info()["tuning"] == saved["info"]["tuning"] and index.list() == saved["photos"]
    for answer, then in zip(index.predict_many(QUERIES[:3]), saved["answers"], strict=False):
        assert answer.label == then["label"]
        assert answer.confidence == pytest.approx(then["confidence"], abs=0.05)
    monkeypatch.setattr("fewvit.training.tuner.FEWEST_STEPS", 2)
    index.rebuild(tune=True, **{"tune_backbone": None} if name == "named" else {})
    assert index.info()["tuning"]["added_since"] == 0


def test_a_tuned_index_opens_after_all_that_it_was_tuned_on_is_erased(tmp_path):
    path = shutil.copy(FORMATS / "2/tuned-shared.fv", tmp_path)
    expected = fewvit.Index(path).info()["encoders"]
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        ((text,),) = database.execute("SELECT value FROM meta WHERE key = 'manifest'")
        manifest = json.loads(text)
        manifest["ledger"]["blobs"]["trials"] = []
        row = ("manifest", json.dumps(manifest))
        database.execute("REPLACE INTO meta VALUES (?, ?, ?)", (*row, checksum("meta", row)))
        database.execute("DELETE FROM blobs WHERE name = 'trials'")
    assert fewvit.Index(path).info()["encoders"] == expected


def test_ids_that_users_have_seen_stay_valid_and_new_ones_differ(tmp_path, monkeypatch):
    index, (saved, *_) = lived_in("tuned-shared", tmp_path)
    monkeypatch.setattr("fewvit.gallery.inbox.DOUBTFUL_BELOW", 2)
    index.predict(picture("v"), collect=True)
    *old, new = sorted(number for group in index.inbox() for number in group["ids"])
    assert old == [number for number, _ in saved["inbox"]]
    assert new > max(photo["id"] for photo in saved["photos"])
    assert index.thumbnail(old[0]) and index.accept("w", [old[0], new]) == 2


def test_threads_share_an_older_file(tmp_path):
    index, (saved, *_) = lived_in("tuned-shared", tmp_path)

    def look(_):
        return index.photos(search="scene", limit=3), index.list(), index.predict(QUERIES[0])

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(look, range(40))
    assert first[1] == saved["photos"] and all(other == first for other in others)
