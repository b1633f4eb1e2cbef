"""Nothing that fewvit keeps or shows gives away more than it must."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

import fewvit
from fewvit.images.copying import copy_of
from fewvit.images.decoding import content_hash, encoded, open_image
from helpers import ROOT, TINY, cells, picture, write_classes

SECRET = b"SecretCam"


def with_metadata(image, kind, orientation=1):
    exif, notes = Image.Exif(), PngImagePlugin.PngInfo()
    exif.update({0x010F: SECRET.decode(), 0x0112: orientation})
    exif.get_ifd(0x8825).update({1: "N", 2: (52.0, 31.0, 7.0)})
    notes.add_text("Author", SECRET.decode())
    tags = {"exif": exif.tobytes(), "xmp": SECRET, "comment": SECRET, "pnginfo": notes}
    image.save(stream := io.BytesIO(), kind, **tags)
    return stream.getvalue() + SECRET  # Where a phone appends its video.


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "GIF"])
def test_a_copy_has_the_pixels_and_nothing_else(kind, orientation):
    file = with_metadata(picture("a").resize((40, 24)), kind, orientation)
    copy = copy_of(file, content_hash(file))
    assert SECRET not in copy and not Image.open(io.BytesIO(copy)).getexif()
    assert np.array_equal(open_image(copy), open_image(file))


def test_a_strip_too_long_for_a_jpeg_still_gets_a_copy():
    file = encoded(Image.new("RGB", (100_000, 50)), "PNG")
    assert open_image(copy_of(file, content_hash(file))).size == (65_500, 33)


def test_no_way_into_an_index_keeps_metadata(later, tmp_path):
    def jpegs(label, seed=0):
        return [with_metadata(picture(label, n, seed), "JPEG") for n in range(5)]

    data = {label: jpegs(label) for label in "ab"}
    index = fewvit.Index.build(data, tmp_path / "i.fv", keep_photos=True, **TINY)
    index.add("c", jpegs("c"))
    index.sync(data | {"d": jpegs("d")})
    index.calibrate({label: jpegs(label, 1) for label in "abcd"})
    list(index.predict_many(jpegs("w"), collect=True))
    assert index.status()["inbox"] and SECRET not in index.path.read_bytes()


def test_a_migration_strips_the_copies_and_keeps_the_hand_edits(tmp_path):
    old, shop = ROOT / "tests/formats/2/private.fv", tmp_path / "shop"
    query = "SELECT {} FROM (SELECT * FROM photos UNION SELECT * FROM dropped) JOIN pictures"
    query += " USING (hash) WHERE kind = 'copy' ORDER BY id"
    paths, files = (cells(old, query.format(column)) for column in ("path", "data"))
    index = fewvit.Index(shutil.copy(old, tmp_path))
    index.extract(out := tmp_path / "out")
    for path, file in zip(paths, files, strict=True):
        place = shop / Path(path).relative_to("/home/ann/shop")
        place.parent.mkdir(parents=True, exist_ok=True)
        place.write_bytes(file)
    before = index.list()
    assert len(files) == 16 and all(SECRET in file for file in files)
    assert "ann" not in str([before, index.inbox(), index.predict(picture("a"))])
    assert SECRET not in (copy := (out / "d/00.jpg").read_bytes())
    assert np.array_equal(open_image(copy), open_image(shop / "d/00.jpg"))

    assert index.sync(shop, prune=True)["plan"] == []
    assert SECRET not in index.path.read_bytes() and index.status()["inbox"] == 4
    assert [(p["id"], p["label"]) for p in index.list()] == [(p["id"], p["label"]) for p in before]
    assert index.sync(out)["plan"] == []


def test_nothing_shows_the_folders_above_the_data(model_folder, tmp_path, cli, monkeypatch):
    home = tmp_path / "a-private-home"
    shop, test = (write_classes(home / name, "abc", 8, seed=len(name)) for name in ("shop", "t"))
    model = shutil.copytree(model_folder, home / "model")
    index = fewvit.Index.build(shop, tmp_path / "i.fv", model=model)
    index.add("b", write_classes(home / "loose", "a", 1, seed=7) / "a")
    (test / "a/00.png").rename(test / "b/wrong.png")
    list(index.predict_many(write_classes(home / "new", "w", 3), collect=True))
    (out := tmp_path / "out").mkdir()
    monkeypatch.chdir(out)
    picture("a", 50).save("query.png")
    shown = [index.list(), index.inbox(), index.suspects(), index.info(), index._repr_html_()]
    shown.append(index.predict("query.png", neighbours=30))
    shown.append(cli("predict", index.path, "query.png", "--csv", "answers.csv").stdout)
    shown.append(cli("evaluate", index.path, test, "--report", "report.html", "--json").stdout)
    cli("export", index.path, "--out", "index"), cli("export", model, "--out", "model")
    shown += [file.read_bytes() for file in out.rglob("*.*")]
    assert "a/01.png" in str(shown[0]) and "b/wrong.png" in Path("report.html").read_text()
    for private in (home.name, str(tmp_path), str(ROOT), "site-packages"):
        assert private not in str(shown)


def test_an_unknown_answer_carries_no_data(index, tmp_path, cli):
    for label in "abcdef":
        index.set(label, {"price": "9.99"})
    picture("w").save(file := tmp_path / "w.png")
    answer = index.predict(file)
    assert answer.unknown and answer.data is None and index.predict(picture("a", 50)).data
    printed = cli("predict", index.path, file, "--json", "--csv", table := tmp_path / "a.csv")
    shown = [printed.stdout, cli("predict", index.path, file).stdout, answer._repr_html_()]
    assert "9.99" not in json.dumps([*shown, *csv.reader(table.read_text().splitlines())])


def test_forgetting_reaches_the_cache_the_calibration_and_the_inbox(
    shop, later, tmp_path, monkeypatch
):
    monkeypatch.setenv("FEWVIT_CACHE", str(cache := tmp_path / "cache"))  # The shared one is large.

    def written():
        files = [*cache.rglob("*"), *tmp_path.glob("*i.fv*")]
        return b"".join(file.read_bytes() for file in files if file.is_file())

    secrets = [shop / "a/private-1.png", tmp_path / "private-2.png", tmp_path / "private-3.png"]
    for number, (file, kind) in enumerate(zip(secrets, "aaw", strict=True)):
        picture(kind, number, seed=77).save(file)
    index = fewvit.Index.build(shop, tmp_path / "i.fv", keep_photos=True, **TINY)
    index.calibrate({"a": [later / "a", secrets[1]], "b": later / "b"})
    index.predict(secrets[2], collect=True)
    traces = [b"private-", *(content_hash(file).encode() for file in secrets)]
    traces += [vector.tobytes()[:32] for vector in index.embed(secrets)]
    assert all(trace in written() for trace in traces)
    index.drop(secrets)
    index.forget()
    assert not any(trace in written() for trace in traces)
    assert index.sync(shop)["added"] == 0
