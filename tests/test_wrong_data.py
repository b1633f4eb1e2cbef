"""Wrong data stops a command before any work, unless the bad files are to be skipped."""

import shutil

import pytest
from PIL import Image

import fewvit
from fewvit import FewvitError
from helpers import TINY, TINY_FLAGS
from layouts import table


@pytest.fixture
def faulty(shop):
    shutil.copy(shop / "a/00.png", shop / "b/copy.png")
    (shop / "c/00.png").write_bytes((shop / "c/00.png").read_bytes()[:90])
    rows = [(path.relative_to(shop), path.parent.name) for path in sorted(shop.glob("*/*"))]
    rows = [*rows[:-1], (rows[-1][0], "4.00638E+12"), ("gone.png", "a"), ("lost.png", "b")]
    return table(shop / "labels.csv", [("file", "label"), *rows])[1]


def test_every_cause_is_listed_once_before_any_model_is_loaded(faulty, tmp_path, monkeypatch):
    monkeypatch.delattr("fewvit.building.recipe.resolve")
    with pytest.raises(FewvitError) as stop:
        fewvit.Index.build(faulty, tmp_path / "i.fv")
    causes = ["2 images that cannot be found", "1 code that a spreadsheet has rounded"]
    causes += ["1 image that cannot be read", "2 images with the same picture in another class"]
    for words in [*causes, "gone.png", "c/00.png", "copy.png", "--skip-bad"]:
        assert str(stop.value).count(words) == 1, words
    assert not list(tmp_path.glob("*.fv"))


def test_every_command_stops_or_says_what_it_skipped(index, faulty, tmp_path, cli):
    for command in (
        ["index", "build", faulty, "--out", tmp_path / "i.fv", *TINY_FLAGS],
        ["episode-train", faulty, "--out", tmp_path / "model", "--episodes", 1, *TINY_FLAGS],
        ["episode-eval", faulty, "--episodes", 2, *TINY_FLAGS],
        ["evaluate", index.path, faulty],
        ["index", "sync", index.path, faulty],
    ):
        stopped = [cli(*command, *flag, ok=False) for flag in ([], ["--strict"])]
        for result in (*stopped, cli(*command, "--skip-bad")):
            assert all(name in result.stderr for name in ("gone", "c/00", "a/00", "copy", "E+12"))
    sizes = fewvit.Index(tmp_path / "i.fv").info()["classes"]
    assert sizes == {"a": 7, "b": 8, "c": 7, "d": 8, "e": 8, "f": 7}
    assert "gone.png" in cli("check", faulty, ok=False).stderr


def test_a_skipped_photo_is_not_pruned(shop, tmp_path):
    rows = [(path.relative_to(shop), path.parent.name) for path in sorted(shop.glob("*/*"))]
    data = table(shop / "labels.csv", [("file", "label"), *rows])[1]
    index = fewvit.Index.build(data, tmp_path / "i.fv", **TINY)
    shutil.copy(shop / rows[2][0], shop / "copy.png")
    table(data, [("file", "label"), (rows[0][0], ""), *rows[2:], ("copy.png", "b")])
    assert [step["path"] for step in index.sync(data, prune=True, strict=False)["plan"]] == [
        "a/01.png"
    ]


def test_predict_answers_every_good_file_and_then_fails(index, faulty, cli):
    for flags in ([], ["--strict"], ["--skip-bad"]):
        result = cli(
            "predict", index.path, faulty.parent, "--json", *flags, ok="--skip-bad" in flags
        )
        assert sum("label" in record for record in result.records) == 48
        assert "c/00.png" in result.stderr


def test_a_flat_image_is_named_and_stops_a_build_if_two_classes_have_it(shop, tmp_path, caplog):
    Image.new("RGBA", (9, 9), (50, 60, 70, 0)).save(shop / "a/clear.png")
    found = fewvit.check(shop)
    assert found["flat"] == [str(shop / "a/clear.png")] and not found["ok"]
    fewvit.Index.build(shop, tmp_path / "i.fv", **TINY)
    assert "one flat colour" in caplog.text
    Image.new("L", (20, 20), 255).save(shop / "b/white.jpg")
    with pytest.raises(FewvitError, match=r"same picture in another class.*\n.*clear\.png"):
        fewvit.Index.build(shop, tmp_path / "other.fv", **TINY)


def test_a_no_break_space_makes_no_second_class_and_hides_no_old_one(index, later, monkeypatch):
    index.rename("a", "green tea")
    index.add("green\xa0tea", later / "a")
    assert index.info()["classes"]["green tea"] == 18
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("fewvit.datasets.examples.UNSEEN", {})
        index.rename("b", "mint\xa0tea")
    index.remove("mint\xa0tea")
    assert len(index.info()["classes"]) == 5


def test_a_photo_that_was_saved_again_is_still_the_same_photo(shop, tmp_path):
    Image.open(shop / "a/00.png").save(shop / "b/again.tif")
    assert len(fewvit.check(shop)["duplicates_across"]) == 1
    with pytest.raises(FewvitError, match=r"again\.tif: as 'b', and also in 'a'"):
        fewvit.Index.build(shop, tmp_path / "i.fv", **TINY)
