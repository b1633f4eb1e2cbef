"""What a person did by hand outlasts syncs, rebuilds and reopenings."""

import pickle
import shutil

import pytest
from PIL import Image

import fewvit
from fewvit.images import copying
from helpers import TINY, picture, state_of, write_classes
from walk import QUERIES


@pytest.fixture
def index(shop, tmp_path):
    return fewvit.Index.build(shop, tmp_path / "shop.fv", keep_photos=True, **TINY)


def labels(index):
    return {photo["path"]: photo["label"] for photo in index.list()}


def correct(index, shop):
    index.move("b", shop / "a/00.png")
    index.drop(shop / "a/01.png")
    index.rename("c", "cherry")
    index.merge("d", "e")
    index.remove("f")


@pytest.mark.parametrize("between", ["nothing", "forget", "rebuild", "the folder moves"])
def test_hand_edits_outlast_every_sync(between, index, shop):
    correct(index, shop)
    before = labels(index)
    if between == "the folder moves":
        shop = shop.rename(shop.with_name("elsewhere"))
    elif between != "nothing":
        getattr(index, between)()
    for prune in (False, True, True):
        result = fewvit.Index(index.path).sync(shop, prune=prune)
        assert result["plan"] == [] and labels(index) == before
    for folder in "cdf":
        picture(folder, 70).save(shop / folder / "new.png")
    index.sync(shop)
    assert labels(index) == before | {"c/new.png": "cherry", "d/new.png": "e", "f/new.png": "f"}


def test_moving_the_file_is_the_newer_word(index, shop):
    correct(index, shop)
    (shop / "a/00.png").rename(shop / "c/moved.png")
    (shop / "a/01.png").rename(shop / "b/dropped.png")
    (shop / "d/00.png").rename(shop / "a/merged.png")
    index.sync(shop)
    wanted = {"c/moved.png": "cherry", "b/dropped.png": "b", "a/merged.png": "a"}
    assert labels(index).items() >= wanted.items()
    (shop / "c/moved.png").rename(shop / "a/00.png")
    index.sync(shop)
    assert labels(index)["a/00.png"] == "a"


def test_another_name_for_a_file_or_its_folder_is_no_new_label(index, shop):
    correct(index, shop)
    (shop / "a/00.png").rename(shop / "a/moved.png")
    (shop / "a/01.png").rename(shop / "a/dropped.png")
    (shop / "a").rename(shop / "apple")
    assert index.sync(shop, prune=True)["renamed"] == {"a": "apple"}
    assert labels(index)["apple/moved.png"] == "b" and len(index.list("apple")) == 6


def test_a_label_file_overrules_only_by_changing(shop, tmp_path):
    def listing(**changed):
        rows = {f"{f.parent.name}/{f.name}": f.parent.name for f in shop.glob("*/*")} | changed
        (file := shop / "labels.csv").write_text("\n".join(map(",".join, rows.items())))
        return file

    index = fewvit.Index.build(listing(), tmp_path / "i.fv", **TINY)
    index.move("b", [shop / "a/00.png", shop / "a/01.png"])
    index.sync(listing(**{"a/01.png": "c"}), prune=True)
    assert [labels(index)[f"a/0{n}.png"] for n in range(3)] == ["b", "c", "a"]


def test_undoing_an_edit_takes_its_correction_back(index, shop):
    index.rename("c", "cherry")
    index.undo()
    index.move("cherry", shop / "a/00.png")
    picture("c", 70).save(shop / "c/new.png")
    index.sync(shop)
    assert labels(index)["c/new.png"] == "c"


def test_a_correction_waits_for_a_file_that_was_away(index, shop, tmp_path):
    correct(index, shop)
    before = labels(index)
    (shop / "a").rename(tmp_path / "away")
    assert index.sync(shop, prune=True)["removed"] == 7
    (tmp_path / "away").rename(shop / "a")
    index.sync(shop, prune=True)
    assert labels(index) == before


def test_pruning_touches_only_what_came_from_that_folder(index, shop, tmp_path):
    other = write_classes(tmp_path / "other", "ax", 3, seed=5)
    assert index.sync(other, prune=True)["removed"] == 0
    assert index.sync(shop, prune=True)["removed"] == 0
    (other / "a/00.png").unlink()
    (shop / "b/00.png").unlink()
    assert index.sync(other, prune=True)["plan"] == [{"path": "a/00.png", "from": "a", "to": None}]
    assert len(index.list()) == 48 + 5


def test_a_folder_renamed_in_one_source_still_takes_the_photos_of_another(index, shop, tmp_path):
    index.sync(other := write_classes(tmp_path / "other", "a", 2, seed=5))
    (shop / "a").rename(shop / "apple")
    index.sync(shop)
    picture("a", 70).save(other / "a/new.png")
    index.sync(other)
    assert index.info()["classes"]["apple"] == 11 and "a" not in index.info()["classes"]


@pytest.mark.parametrize("flags", [[], ["--prune"], ["--prune", "--dry-run"]])
def test_a_folder_that_is_mostly_gone_stops_the_sync(flags, index, shop, cli):
    for label in "abcd":
        shutil.rmtree(shop / label)
    before = index.path.read_bytes()
    message = cli("index", "sync", index.path, shop, *flags, ok=False).stderr
    assert "lacks 32 of the 48 photos" in message and index.path.read_bytes() == before
    assert index.sync(shop, prune=True, force=True)["removed"] == 32


def test_data_outlasts_the_photos_of_its_class(index, shop, later, tmp_path):
    index.set("a", {"sku": "007"})
    index.calibrate(later)
    before = index.info()
    (shop / "a").rename(tmp_path / "away")
    index.sync(shop, prune=True)
    index.forget()
    assert index.info()["empty_classes"] == {"a": {"sku": "007"}}
    assert "a" not in dict(index.predict(picture("a"), top=9).top)
    (tmp_path / "away").rename(shop / "a")
    index.sync(shop, prune=True)
    assert index.info()["data"] == before["data"]
    assert index.info()["calibration"] == pytest.approx(before["calibration"])
    index.remove("a")
    index.add("a", picture("a"))
    assert index.info()["data"] == {}


def test_folders_that_are_merged_on_disk_join_their_data(index, shop, caplog):
    index.set("a", {"sku": "1", "shelf": "top"})
    index.set("b", {"sku": "2"})
    for file in list((shop / "a").iterdir()):
        file.rename(shop / f"b/a{file.name}")
    (shop / "a").rmdir()
    assert index.sync(shop)["merged"] == {"a": "b"}
    assert index.info()["data"] == {"b": {"sku": "2", "shelf": "top"}}
    assert "sku=2 and not sku=1" in caplog.text


def test_a_file_that_leaves_a_hand_made_class_takes_no_data_along(index, shop):
    index.move("special", shop / "a/00.png")
    index.set("special", {"price": "99"})
    (shop / "a/00.png").rename(shop / "b/moved.png")
    index.sync(shop)
    assert index.info()["data"] == {}


@pytest.mark.parametrize("how", [{}, {"head": "matching"}, TINY | {"width": 64}], ids=len)
def test_a_rebuild_keeps_the_history_the_inbox_and_the_calibration(how, index, shop, later):
    twin = fewvit.Index(shutil.copy(index.path, index.path.with_name("twin.fv")))
    twin.rebuild(**how)
    index.calibrate(later, keep=0.8)
    correct(index, shop)
    list(index.predict_many([picture("w", n) for n in range(5)], collect=True))
    before = index.status()
    shutil.rmtree(shop)
    index.rebuild(**how)
    assert before["inbox"] and index.status() | {"revision": ""} == before | {"revision": ""}
    assert index.info()["calibration"].items() >= {"kind": "separate", "keep": 0.8}.items()
    for _ in range(6):
        index.undo()
    assert state_of(index, QUERIES) == state_of(twin, QUERIES)


def test_an_undo_that_needs_a_lost_photo_waits_for_it(shop, tmp_path, caplog):
    index = fewvit.Index.build(shop, tmp_path / "i.fv", **TINY)
    index.drop(1)
    (shop / "a/00.png").rename(tmp_path / "away")
    index.rebuild(**TINY | {"width": 64})
    assert "Undo will not bring back 1 dropped photo" in caplog.text
    with pytest.raises(fewvit.FewvitError, match=r"a/00\.png"):
        index.undo()
    (tmp_path / "away").rename(shop / "a/00.png")
    index.rebuild()
    assert index.undo() == "drop 1 photo" and len(index.list()) == 48


def test_adding_an_enrolled_photo_is_a_move(index, shop):
    assert index.add("b", (shop / "a/00.png").read_bytes()) == 1
    index.sync(shop, prune=True)
    assert index.list("b")[0]["id"] == 1 and len(index.list()) == 48


def test_an_extracted_smaller_copy_is_never_enrolled_again(shop, tmp_path, monkeypatch):
    monkeypatch.setattr(copying, "WHOLE_UP_TO", 0)
    index = fewvit.Index.build(shop, tmp_path / "i.fv", keep_photos=True, **TINY)
    shutil.rmtree(shop)
    index.extract(out := tmp_path / "out")
    assert index.add("a", out / "a") == 0 and index.add("b", out / "a/00.jpg") == 1
    index.drop(out / "c/00.jpg")
    assert index.sync(out, prune=True)["plan"] == []
    assert index.list("b")[0]["id"] == 1 and len(index.list()) == 47


def test_sorted_piles_read_back(index, later, strangers, tmp_path, cli):
    for old, new in {"a": "a:b", "b": "50%3A", "c": "_unknown", "d": "x/y"}.items():
        index.rename(old, new)
    cli("predict", index.path, later, strangers, "--sort-into", piles := tmp_path / "piles")
    answers = list(index.predict_many([later, strangers]))
    assert any(answer.unknown for answer in answers)
    built = fewvit.Index.build(piles, tmp_path / "piles.fv", **TINY)
    assert sorted(labels(built).values()) == sorted(a.label for a in answers if not a.unknown)
    index.sync(piles)
    assert index.info()["classes"].keys() == built.info()["classes"].keys()


def test_a_batch_follows_its_classes_and_is_one_edit(index, caplog):
    batch = index.batch(["a", "b", "c", "new"])
    for label in ("a", "b", "c", "new"):
        batch.add(label, picture(label, 70))
    index.rename("a", "apple")
    index.merge("b", "d")
    index.remove("c")
    index.rebuild(**TINY | {"width": 64})
    before = index.info()["classes"]
    batch.add("a", picture("a", 71))
    assert batch.finish() == 4 and "'c', since that was removed" in caplog.text
    assert index.info()["classes"] == before | {"apple": 10, "d": 17, "new": 1}
    index.undo()
    assert index.info()["classes"] == before


def test_prepared_photos_are_enrolled_without_the_model(index, monkeypatch, caplog):
    sent = pickle.dumps(index.prepare([picture("w", 0), b"no image", picture("w", 1)]))
    monkeypatch.setattr("fewvit.encoders.engine.open_session", None)
    batch = fewvit.Index(index.path).batch()
    batch.add("w", pickle.loads(sent))
    assert batch.finish() == 2 and "image 1: not an image" in caplog.text
    assert index.predict(picture("w", 2)).label == "w"


@pytest.mark.parametrize("prune", [False, True])
def test_new_tags_keep_a_move_or_a_drop_and_a_retake_does_not(prune, index, shop):
    moved, dropped, retaken = (shop / f"a/0{number}.png" for number in range(3))
    index.move("b", moved)
    index.drop([dropped, retaken])
    index.forget()
    picture("a", 77).save(retaken)
    for rating in "45":
        for file in (moved, dropped):
            (tags := Image.Exif())[270] = rating
            Image.open(file).copy().save(file, exif=tags)
        index.sync(shop, prune=prune)
        classes = {name: set() for name in ("a/00.png", "a/01.png", "a/02.png")}
        for photo in index.list():
            classes.get(photo["path"], set()).add(photo["label"])
        assert list(classes.values()) == [{"b"}, set(), {"a"}]
        assert index.sync(shop, prune=prune)["plan"] == []
    index.drop(moved)
    assert index.sync(shop)["added"] == 0
