"""`index sync`."""

import shutil

import pytest

import fewvit
from fewvit.encoders.ensemble import Ensemble
from helpers import TINY, picture, state_of
from walk import QUERIES


@pytest.fixture
def index(shop, tmp_path):
    return fewvit.Index.build(shop, tmp_path / "shop.fv", **TINY)


def counts(result):
    return result["added"], result["moved"], result["removed"]


def test_it_embeds_only_what_is_new_and_is_one_edit(index, shop, tmp_path, cli, monkeypatch):
    (shop / "g").mkdir()
    picture("g").save(shop / "g/new.png")
    picture("a", 50).save(shop / "a/01.png")  # Other content under the same name.
    (shop / "b/00.png").rename(shop / "c/from-b.png")
    (shop / "d/00.png").rename(shop / "d/renamed.png")
    shutil.copy(shop / "d/01.png", shop / "d/00-twin.png")
    (shop / "e/00.png").unlink()
    before, file = state_of(index, QUERIES), index.path.read_bytes()
    embedded, embed = [], Ensemble.embed
    monkeypatch.setattr(
        Ensemble, "embed", lambda e, images: embedded.extend(images) or embed(e, images)
    )

    plan = cli("index", "sync", index.path, shop, "--prune", "--dry-run", "--json").records[0]
    assert "from b to c" in cli("index", "sync", index.path, shop, "--dry-run").stdout
    assert index.path.read_bytes() == file and not embedded
    assert cli("index", "sync", index.path, shop, "--prune", "--json").records[0] == plan
    assert counts(plan) == (2, 1, 2) and plan["updated"] == 1
    assert embedded == [shop / "a/01.png", shop / "g/new.png"]
    assert {
        "id": 9,
        "label": "c",
        "path": "c/from-b.png",
        "group": None,
    } in index.list()

    (shop / "d/00-twin.png").unlink()
    fresh = fewvit.Index.build(shop, tmp_path / "fresh.fv", **TINY)
    assert state_of(index, QUERIES)[1:] == state_of(fresh, QUERIES)[1:]
    file = index.path.read_bytes()
    monkeypatch.chdir(shop / "a")
    assert counts(index.sync("..", prune=True)) == (0, 0, 0) and index.path.read_bytes() == file
    index.undo()
    assert state_of(index, QUERIES) == before


def test_only_prune_removes_and_never_what_came_by_hand(index, shop):
    picture("a", 60).save(shop / "a/hand.png")
    index.add("a", [shop / "a/hand.png", picture("a", 61)])
    assert counts(index.sync(shop)) == (0, 0, 0)
    shutil.rmtree(shop / "a")
    result = index.sync(shop)
    assert (counts(result), result["stale"], len(index.list("a"))) == ((0, 0, 0), 8, 10)
    assert counts(index.sync(shop, prune=True)) == (0, 0, 8)
    assert [photo["id"] for photo in index.list("a")] == [49, 50]


@pytest.mark.parametrize("fate", ["missing", "empty", "hollow", "unreadable"])
def test_a_folder_that_is_not_there_empties_nothing(fate, index, shop):
    shutil.rmtree(shop)
    if fate != "missing":
        (shop if fate == "empty" else shop / "a").mkdir(parents=True)
    if fate == "unreadable":
        (shop / "a/00.png").write_text("not yet copied")
    before = index.path.read_bytes()
    with pytest.raises(fewvit.FewvitError, match=r"no folder|no labelled|lacks 47"):
        index.sync(shop, prune=True)
    assert index.path.read_bytes() == before


@pytest.mark.parametrize("mount_point", [False, True])
def test_a_photo_that_is_out_of_reach_is_not_pruned(mount_point, shop, tmp_path, caplog):
    disk = (shop / "a").rename(tmp_path / "disk")
    (shop / "a").symlink_to(disk)
    index = fewvit.Index.build(shop, tmp_path / "linked.fv", **TINY)
    shutil.rmtree(disk)
    if mount_point:
        disk.mkdir()
    (shop / "b/00.png").write_bytes((shop / "b/00.png").read_bytes()[:60])
    for dry_run in (True, False):
        assert counts(index.sync(shop, prune=True, dry_run=dry_run, strict=False)) == (0, 0, 0)
    assert "b/00.png" in caplog.text and len(index.list()) == 48
    with pytest.raises(fewvit.FewvitError, match=r"b/00\.png"):
        index.sync(shop)


def test_a_renamed_folder_keeps_its_data_and_calibration(index, shop, later):
    index.calibrate(later)
    index.set("a", {"sku": "007"})
    index.add("a", picture("a", 60))
    calibration = index.info()["calibration"]
    (shop / "a").rename(shop / "apple")
    (shop / "apple/00.png").unlink()
    result = index.sync(shop)
    assert (counts(result), result["renamed"]) == ((0, 7, 0), {"a": "apple"})
    assert len(index.list("apple")) == 9
    assert index.info()["data"] == {"apple": {"sku": "007"}}
    assert index.info()["calibration"] == calibration


def test_it_follows_a_label_file_and_its_groups(index, shop, tmp_path):
    files = sorted(shop.glob("*/*.png"))
    rows = [f"{f.relative_to(shop)},{f.parent.name},{n // 2}" for n, f in enumerate(files)]
    rows[0] = "a/00.png,b,alone"
    (shop / "labels.csv").write_text("\n".join(["file,label,group", *rows]))
    result = index.sync(shop / "labels.csv")
    assert (counts(result), result["updated"]) == ((0, 1, 0), 47)
    fresh = fewvit.Index.build(shop / "labels.csv", tmp_path / "fresh.fv", **TINY)
    assert state_of(index, QUERIES)[1:] == state_of(fresh, QUERIES)[1:]
    assert index.sync(shop, dry_run=True)["updated"] == 0  # A folder has no groups to set.


@pytest.mark.usefixtures("twins_allowed")
def test_one_image_in_two_classes_is_followed_in_both(index, shop):
    shutil.copy(shop / "a/00.png", shop / "b/copy.png")
    assert counts(index.sync(shop)) == (1, 0, 0)
    (shop / "a/00.png").unlink()
    assert counts(index.sync(shop, prune=True)) == (0, 0, 1)
    assert index.list("b")[-1]["path"] == "b/copy.png"
