"""Kept photos, `index rebuild` and `index extract`."""

import io
import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

import fewvit
from fewvit.encoders.ensemble import Ensemble
from fewvit.gallery import fitting
from fewvit.gallery.photos import file_at, location_of
from fewvit.images import copying
from fewvit.images.decoding import content_hash
from helpers import TINY, cells, load_examples, picture, state_of
from walk import QUERIES


def grouped(shop):
    files = sorted(shop.glob("*/*.png"))
    rows = [f"{f.relative_to(shop)},{f.parent.name},{n // 2}" for n, f in enumerate(files)]
    (shop / "labels.csv").write_text("\n".join(["file,label,group", *rows]))
    return shop / "labels.csv"


def test_everything_carries_over_to_another_model_with_the_originals_gone(
    shop, later, strangers, model_folder, tmp_path, cli
):
    probes, labels = shutil.copytree(later, tmp_path / "later"), grouped(shop)

    def lived_in(index):
        index.add("new", [picture("new", n) for n in range(3)])
        index.drop(3)
        index.set("a", {"sku": "007"})
        index.calibrate(probes, unknown=strangers, keep=0.8)
        return index

    index = lived_in(fewvit.Index.build(labels, tmp_path / "i.fv", keep_photos=True, **TINY))
    fresh = lived_in(
        fewvit.Index.build(labels, tmp_path / "f.fv", model=model_folder, keep_photos=True)
    )
    fresh.refit()  # `calibrate` scores the classes in another order, which can round otherwise.
    shutil.rmtree(shop), shutil.rmtree(probes)
    result = cli("index", "rebuild", index.path, "--model", model_folder, "--json")
    assert state_of(index, QUERIES) == state_of(fresh, QUERIES)
    assert result.records[0]["estimate"] and not result.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"i.fv", "f.fv"}
    index.add("new", picture("new", 9))
    assert index.list("new")[-1]["id"] > 51


def test_without_copies_it_names_what_is_missing_and_changes_nothing(shop, tmp_path, cli):
    index = fewvit.Index.build(shop, tmp_path / "i.fv", **TINY)
    (shop / "a/00.png").unlink()
    picture("b", 50).save(shop / "b/01.png")
    before = index.path.read_bytes()
    for command in (["rebuild", index.path], ["extract", index.path, "--out", tmp_path / "out"]):
        message = cli("index", *command, ok=False).stderr
        assert "1  a/00.png" in message and "10  b/01.png" in message
    assert index.path.read_bytes() == before and not (tmp_path / "out").exists()
    index.sync(shop.rename(tmp_path / "moved"), prune=True)
    before = state_of(index, QUERIES)
    index.rebuild(keep_photos=True)
    shutil.rmtree(tmp_path / "moved")
    index.rebuild()
    assert state_of(index, QUERIES) == (before[0], before[1] | {"keep_photos": True}, before[2])


def test_lost_calibration_photos_are_named(index, later, tmp_path, caplog, monkeypatch):
    index.calibrate(probes := shutil.copytree(later, tmp_path / "later"))
    (probes / "a/00.png").unlink()
    index.rebuild()  # Its own model's vectors still hold.
    assert index.info()["calibration"]["images"] == 60
    with monkeypatch.context() as patch, pytest.raises(fewvit.FewvitError, match=r"a/00\.png"):
        patch.delattr(Ensemble, "embed")  # It says so before any work.
        index.rebuild(**TINY | {"width": 64})
    index.rebuild(strict=False, **TINY | {"width": 64})
    assert "1 calibration photo" in caplog.text and index.info()["calibration"]["images"] == 59
    shutil.copy(later / "a/00.png", probes / "a")
    index.rebuild()
    assert index.info()["calibration"]["images"] == 60


def test_it_keeps_what_is_not_given(photos, tmp_path):
    how = TINY | {"head": "matching", "extra_views": 2, "thumbnails": False}
    index = fewvit.Index.build(photos, tmp_path / "i.fv", **how)
    before = state_of(index, QUERIES)
    index.rebuild()
    assert state_of(index, QUERIES) == before
    index.rebuild(head="whitened", shrinkage=2)
    how |= {"head": "whitened", "shrinkage": 2}
    fresh = fewvit.Index.build(photos, tmp_path / "f.fv", **how)
    assert state_of(index, QUERIES) == state_of(fresh, QUERIES)
    assert cells(index.path, "SELECT count(*) FROM pictures") == [0]
    with pytest.raises(fewvit.FewvitError, match="Give --backbone or --recipe"):
        index.rebuild(size=32)


def test_names_carry_over_or_it_says_so(photos, siglip, model_folder, tmp_path, caplog):
    index = fewvit.Index.build(photos, tmp_path / "i.fv", names=True, shots=1, **siglip)
    index.rebuild(**siglip, fit="pad")
    assert index.info()["names_weight"] is not None
    index.rebuild(model=model_folder)
    assert index.info()["names_weight"] is None and "--names does not carry" in caplog.text


def test_an_edit_made_during_a_rebuild_is_taken_along(shop, model_folder, tmp_path, monkeypatch):
    index = fewvit.Index.build(shop, tmp_path / "i.fv", keep_photos=True, **TINY)
    fresh = fewvit.Index.build(shop, tmp_path / "f.fv", keep_photos=True, model=model_folder)
    fit = fitting.fit

    def edit(either):
        either.add("late", picture("late"))
        either.drop(1)

    def interrupted(*arguments):
        monkeypatch.setattr(fitting, "fit", fit)
        edit(fewvit.Index(index.path))
        return fit(*arguments)

    edit(fresh)
    monkeypatch.setattr(fitting, "fit", interrupted)
    index.rebuild(model=model_folder)
    assert state_of(index, QUERIES) == state_of(fresh, QUERIES)


def test_a_large_photo_is_kept_smaller_and_upright(tmp_path):
    noise = np.random.default_rng(0).normal(0, 8, (1500, 2000, 3))
    large = Image.fromarray(
        (np.asarray(picture("a").resize((2000, 1500))) + noise).clip(0, 255).astype("uint8")
    )
    exif = Image.Exif()
    exif[0x0112] = 6
    large.save(file := tmp_path / "large.jpg", quality=95, exif=exif)
    copy = copying.copy_of(file, content_hash(file))
    kept = Image.open(io.BytesIO(copy))
    assert len(copy) < file.stat().st_size / 4 and kept.size == (768, 1024) and not kept.getexif()
    upright = large.transpose(Image.Transpose.ROTATE_270).resize(kept.size)
    assert np.abs(np.asarray(kept, float) - np.asarray(upright)).mean() < 3


def test_an_extracted_smaller_copy_is_still_the_same_photo(tmp_path, monkeypatch):
    monkeypatch.setattr(copying, "WHOLE_UP_TO", 0)
    for label in "ab":
        picture(label).resize((200, 200)).save(tmp_path / f"{label}.bmp")
    data = {"a": [tmp_path / "a.bmp", picture("a", 1)], "b:": tmp_path / "b.bmp"}
    index = fewvit.Index.build(data, tmp_path / "i.fv", keep_photos=True, **TINY)
    (tmp_path / "a.bmp").unlink()
    index.extract(out := tmp_path / "out")
    assert index.sync(out, prune=True)["plan"] == []
    index.rebuild()
    assert index.drop(out / "a/a.jpg") == 1 and [photo["id"] for photo in index.list()] == [2, 3]


HOSTILE = [
    "007",
    "fruit/apple",
    "fruit",
    "../up",
    "/etc",
    "a:b",
    "a%3Ab",
    ".22LR",
    "CON",
    "é" * 400,
]


@pytest.mark.parametrize("labels", [HOSTILE[:3], [*HOSTILE, "annotations.json"]], ids=len)
def test_an_extracted_gallery_reads_back_the_same(labels, tmp_path, cli):
    data = {label: [picture(label, n) for n in range(2)] for label in labels}
    index = fewvit.Index.build(data, tmp_path / "i.fv", keep_photos=True, **TINY)
    out = tmp_path / "deep/out"
    cli("index", "extract", index.path, "--out", out)
    found = {(e.label, content_hash(Image.open(e.image))) for e in load_examples(out)}
    assert found == {(label, content_hash(image)) for label in labels for image in data[label]}
    assert (out / "annotations.json").is_file() == (len(labels) > 3)
    assert os.listdir(tmp_path / "deep") == ["out"]  # noqa: PTH208
    assert (
        "not an empty folder" in cli("index", "extract", index.path, "--out", out, ok=False).stderr
    )


def test_extract_gives_the_files_back_with_their_groups(shop, tmp_path):
    picture("a", 50).save(tmp_path / "00.png")  # It shares a name with one in `a`.
    index = fewvit.Index.build(grouped(shop), tmp_path / "i.fv", keep_photos=True, **TINY)
    index.add("a", tmp_path / "00.png")
    files = {file.relative_to(shop): file.read_bytes() for file in shop.glob("*/*")}
    shutil.rmtree(shop)
    assert index.extract(out := tmp_path / "out") == 49
    assert all((out / name).read_bytes() == content for name, content in files.items())
    assert (out / "a/00 (2).png").read_bytes() == (tmp_path / "00.png").read_bytes()
    assert json.loads((out / "annotations.json").read_text())[2]["group"] == "1"
    assert index.sync(out, prune=True)["plan"] == []


@pytest.mark.parametrize("name", ["a b#?%41.png", "é.png", os.fsdecode(b"\xff.png")])
def test_a_location_leads_back_to_its_file(name, tmp_path):
    assert file_at(location_of(str(tmp_path / name))) == tmp_path / name
