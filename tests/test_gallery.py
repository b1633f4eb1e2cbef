"""Edits by photo, a class's data, and the history."""

import shutil

import numpy as np
import pytest

import fewvit
from fewvit.store import history
from helpers import ROOT, TINY, cells, picture, state_of
from walk import QUERIES


def id_of(index, file):
    return next(photo["id"] for photo in index.list() if photo["path"] == file.name)


def test_the_commands_edit_by_id_and_by_content_and_undo_in_turn(index, photos, tmp_path, cli):
    listed = cli("index", "list", index.path, "b", "--json").records
    assert listed[0] == {"id": 9, "label": "b", "path": "b/00.png", "group": None}
    elsewhere = shutil.copy(photos / "a/03.png", tmp_path / "renamed.png")
    states = []
    for *edit, sizes in [
        ("drop", 9, elsewhere, 9, {"a": 7, "b": 7}),
        ("move", "a", 10, photos / "c/00.png", {"a": 9, "b": 6, "c": 7}),
        ("move", "split", 11, {"split": 1, "b": 5}),
        ("set", "d", "sku=007", {"d": 8}),
        ("merge", "d", "e", {"e": 16}),
        ("remove", "e", {}),
    ]:
        states.append(state_of(index, QUERIES))
        info = cli("index", edit[0], index.path, *edit[1:], "--json").records[0]
        assert info["classes"].items() >= sizes.items()
    assert "Took back: remove 'e'" in cli("index", "undo", index.path).stdout
    while states:
        assert state_of(index, QUERIES) == states.pop()
        cli("index", "undo", index.path, ok=bool(states))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (["drop", 1, 490], "no photo 490. The nearest by id is photo 48 (f/07.png, in 'f')"),
        (["drop", 1, "9" * 30], "is not an id, and cannot be read"),
        (["move", "a", 9, "LATER/b/01.png"], "by path is photo 10 (b/01.png"),
        (["drop", "PHOTOS/c/01.pgn"], "by path is photo 18 (c/01.png"),
        (["drop", "a"], "'a' is a class"),
        (["move", "PHOTOS/a/00.png", 9], "Give the label first"),
        (["merge", "aa", "b"], "Did you mean 'a'?"),
        (["merge", "a", "bb"], "Did you mean 'b'?"),
        (["merge", "a", "a"], "with itself"),
        (["set", "cc", "k=v"], "Did you mean 'c'?"),
        (["set", "c", "k=v", "price"], "KEY=VALUE, not 'price'"),
        (["set", "c", "k=v", "k=w"], "given twice"),
        (["set", "c", "=v"], "has no key"),
        (["list", "dd"], "Did you mean 'd'?"),
        (["undo"], "nothing to undo"),
    ],
)
def test_a_bad_name_stops_the_whole_edit(edit, message, index, photos, later, cli):
    def placed(text):
        return str(text).replace("PHOTOS", str(photos)).replace("LATER", str(later))

    before = index.path.read_bytes()
    result = cli("index", edit[0], index.path, *map(placed, edit[1:]), ok=False)
    assert placed(message) in result.stderr and index.path.read_bytes() == before


@pytest.mark.usefixtures("twins_allowed")
def test_a_name_that_could_mean_two_photos_is_refused(index, photos, tmp_path, monkeypatch):
    index.sync(dict.fromkeys("ab", photos / "a/00.png"))
    with pytest.raises(fewvit.FewvitError, match=r"more than once, as photo 1 .* and photo 49"):
        index.drop(photos / "a/00.png")
    monkeypatch.chdir(tmp_path)
    shutil.copy(photos / "c/00.png", "5")
    with pytest.raises(fewvit.FewvitError, match="both an id and a file"):
        index.drop("5")
    assert index.drop(["./5", "05"]) == 2
    assert {5, 17}.isdisjoint(photo["id"] for photo in index.list())


def test_python_names_photos_in_any_form(index, photos):
    index.add("x", images := [picture("x", n) for n in range(4)])
    assert index.drop(images[0]) == index.drop(np.asarray(images[1])) == 1
    assert index.drop(np.array([1, 2])) == 2 and index.drop(np.int64(3)) == 1
    assert index.drop((photos / "b/00.png").read_bytes()) == 1
    assert index.move("d", photos / "c") == 8
    assert index.info()["classes"] == {"a": 5, "b": 7, "d": 16, "e": 8, "f": 8, "x": 2}
    with pytest.raises(fewvit.FewvitError, match="Photo 3 has been dropped"):
        index.drop(3)


def test_a_move_to_a_near_miss_says_so(index, caplog):
    index.move("aa", 9)
    assert "If you meant 'a'" in caplog.text


@pytest.mark.usefixtures("twins_allowed")
def test_a_merge_joins_data_and_holds_a_shared_photo_once(shop, tmp_path, caplog):
    shutil.copy(shop / "b/00.png", shop / "a/twin.png")
    index = fewvit.Index.build(shop, tmp_path / "i.fv", **TINY)
    index.set("a", {"sku": "1", "shelf": "top"})
    index.set("b", {"sku": "2"})
    before = state_of(index, QUERIES)
    index.merge("a", "b")
    assert index.info()["data"] == {"b": {"sku": "2", "shelf": "top"}} and "sku=1" in caplog.text
    assert index.info()["classes"]["b"] == 16 and index.sync(shop, prune=True)["plan"] == []
    while index.status()["last_edit"]["summary"] != "set sku of 'b'":
        index.undo()
    assert state_of(index, QUERIES) == before


def test_data_stays_text_and_reaches_the_answer(index, photos, cli):
    image = photos / "a/00.png"
    label = index.predict(image).label
    data = {"sku": "007", "price": "1.50", "url": "a=b&c= <d>", "名": "null\n"}
    cli("index", "set", index.path, label, *(f"{key}={value}" for key, value in data.items()))
    assert cli("predict", index.path, image, "--json").records[0]["data"] == data
    answer = index.predict(image)
    answer.data.clear()
    assert index.predict(image).data == data and hash(answer)
    assert index.set(label, dict.fromkeys(data, "")) == {}
    assert "data" not in index.predict(image).to_json()
    with pytest.raises(fewvit.FewvitError, match="is text"):
        index.set(label, {"sku": 7})


def test_a_description_stands_in_for_the_label(photos, siglip, tmp_path):
    def build(first):
        data = {first: photos / "a/00.png", "pear": photos / "b/00.png", "fig": photos / "c/00.png"}
        return fewvit.Index.build(data, tmp_path / f"{first}.fv", names=True, **siglip)

    def names(index):
        return sorted(cells(index.path, "SELECT name_vector FROM classes"))

    def scores(index):
        return np.array([[p for _, p in answer.top] for answer in index.predict_many(QUERIES)])

    coded, worded = build("x17"), build("green apple")
    plain = names(coded)
    coded.set("x17", {"description": "green apple"})
    coded.rename("x17", "x18")
    for _ in range(2):
        assert scores(coded) == pytest.approx(scores(worded), abs=1e-4) and names(coded) != plain
        coded.rebuild()
    coded.rename("x18", "x17")
    coded.set("x17", {"description": ""})
    assert scores(coded) == pytest.approx(scores(build("x17 ")), abs=1e-4)


def test_strangers_stop_counting_once_their_class_is_enrolled(index, photos, later, strangers):
    index.calibrate(later, unknown=strangers)
    index.add("w", picture("w", 50))
    edited = index.info()["calibration"]
    index.calibrate(later, unknown=strangers, strict=False)
    assert edited == index.info()["calibration"]


def test_an_emptied_index_comes_back_whole(index, later):
    index.calibrate(later)
    before = state_of(index, QUERIES)
    index.drop(photo["id"] for photo in index.list())
    assert index.list() == [] and index.info()["classes"] == {}
    index.undo()
    assert state_of(index, QUERIES) == before


@pytest.mark.parametrize("name", ["index.fv", "compressed.fv"])
def test_the_edit_that_migrates_a_released_file_can_be_undone(name, tmp_path):
    index = fewvit.Index(shutil.copy(ROOT / "tests/formats/1" / name, tmp_path))
    photos, info, answers = state_of(index, QUERIES)
    index.remove(photos[0]["label"])
    index.undo()
    assert (index.list(), index.info()["classes"]) == (photos, info["classes"])
    for now, then in zip(index.predict_many(QUERIES, top=99), answers, strict=True):
        assert dict(now.top) == pytest.approx(dict(then.top), abs=1e-3)


def test_the_history_is_bounded_in_depth_and_in_size(index, monkeypatch):
    monkeypatch.setattr(history, "MOST_EDITS", 3)
    for photo_id in range(1, 6):
        index.drop(photo_id)
    assert cells(index.path, "SELECT id FROM examples WHERE role = 'dropped' ORDER BY id") == [
        3,
        4,
        5,
    ]
    assert cells(index.path, "SELECT count(*) FROM pictures") == [46]
    monkeypatch.setattr(history, "MOST_BYTES", 1)
    index.remove("b")
    assert cells(index.path, "SELECT summary FROM history") == ["remove 'b'"]
    index.undo()
    assert len(index.list()) == 43 == len(cells(index.path, "SELECT hash FROM pictures"))


def test_forgetting_leaves_no_byte_of_a_dropped_photo(photos, tmp_path, cli):
    secret = tmp_path / "a-private-name.png"
    picture("a", 77).save(secret)
    data = {"a": [photos / "a", secret], "b": photos / "b"}
    index = fewvit.Index.build(data, tmp_path / "i.fv", keep_photos=True, **TINY)
    own = f"(SELECT hash FROM examples WHERE id = {id_of(index, secret)})"
    traces = [
        secret.name.encode(),
        *cells(index.path, f"SELECT data FROM pictures WHERE hash = {own}"),
    ]
    traces += cells(index.path, f"SELECT data FROM vectors WHERE example = {id_of(index, secret)}")
    index.move("b", secret)
    index.drop(secret)
    assert len(traces) == 4 and all(trace in index.path.read_bytes() for trace in traces[::3])
    before = state_of(index, QUERIES)
    assert "1 dropped photo" in cli("index", "forget", index.path).stdout
    assert not any(trace[-100:] in index.path.read_bytes() for trace in traces)
    assert state_of(index, QUERIES) == before
