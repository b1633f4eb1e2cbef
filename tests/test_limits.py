"""Nothing hangs, fills the memory or ends in a traceback."""

import io
import json
import os
import random
import shutil
import struct
import sys
import zlib

import pytest
from PIL import Image

import fewvit
from helpers import TINY, TINY_FLAGS, capped, picture, write_classes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it caps memory with ulimit")
ENTITIES = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10))
LAUGHS = f'<!DOCTYPE a [<!ENTITY e0 "ha">{ENTITIES}]><annotation>&e10;</annotation>'
OUTSIDE = '<!DOCTYPE a [<!ENTITY e SYSTEM "other.txt">]><annotation>&e;</annotation>'
LAYERS = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 10}]\n" for n in range(10))
ALIASES = f"a0: &a0 ha\n{LAYERS}names: *a10"


def test_a_huge_image_is_refused(tmp_path):
    (tmp_path / "a").mkdir()
    picture("a").save(stream := io.BytesIO(), "PNG")
    png = stream.getvalue()
    header = b"IHDR" + struct.pack(">II", 18_000, 18_000) + png[24:29]
    claim = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    (tmp_path / "a/huge.png").write_bytes(claim)
    Image.new("L", (16_400, 12_300)).save(tmp_path / "a/200mp.jpg")
    printed = capped("check", tmp_path, ok=True).stdout
    assert "1 readable image" in printed and "huge.png: over the limit of 300 megapixels" in printed


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("a.csv", None, "limit of 256 MB"),
        ("a.json", lambda: "[" * 10**6, "limit of 32 levels"),
        ("a.json", lambda: f"[{'{},' * 20 * 10**6}{{}}]", "limit of 10,000,000 values"),
        ("a.json", lambda: f"[{'{},' * 10**6}{{}}]", "entry 1 is not like"),
        ("a.jsonl", lambda: "1\n" * 20 * 10**6, "limit of 10,000,000 values"),
        ("a.json", lambda: json.dumps([{n: 1} for n in range(10**5)]), "limit of 10,000,000"),
        ("a.csv", lambda: "file,label\n" + "a,b\n" * 15 * 10**6, "limit of 10,000,000 values"),
        ("a.txt", lambda: "a.png 1\n" + "1 " * 30 * 10**6, "limit of 10,000,000 values"),
        ("a.xml", lambda: "<a>" * 10**6, "limit of 32 levels"),
        ("a.xml", lambda: f"<annotations>{'<a/>' * 6 * 10**6}", "limit of 10,000,000 values"),
        ("a.xml", lambda: LAUGHS, "declares XML entities"),
        ("a.xml", lambda: OUTSIDE, "declares XML entities"),
        ("data.yaml", lambda: ALIASES, "YAML alias"),
        ("data.yaml", lambda: "names: " + "[" * 10**5, "limit of 32 levels"),
        ("data.yaml", None, "limit of 1 MB"),
        ("a.csv", lambda: "file,label\n" + "a,b\n" * 10**5, "that cannot be found"),
    ],
)
def test_a_huge_label_file_is_refused(name, make, message, tmp_path):
    with (tmp_path / name).open("w") as file:
        file.write(make()) if make else file.truncate(2**31)
    assert message in capped("check", tmp_path / name, ok=False, seconds=30).stderr
    (tmp_path / name).unlink()


def test_pipes_and_devices_are_never_read(index, tmp_path):
    data = write_classes(tmp_path / "data", "ab", 1)
    for pipe in ("a/pipe.png", "a/pipe", "pipe.csv"):
        os.mkfifo(data / pipe)
    (data / "b/zero.png").symlink_to("/dev/zero")
    assert capped("check", data, ok=True).stdout.count("not an ordinary file") == 2
    (tmp_path / "zero.json").symlink_to("/dev/zero")
    (data / "pipe.csv").rename(data / "labels.csv")
    for command in (
        ["check", data],
        ["check", data / "labels.csv"],
        ["check", tmp_path / "zero.json"],
        ["predict", index.path, data / "a/pipe.png", "/dev/zero"],
        ["index", "drop", index.path, data / "a/pipe.png"],
    ):
        assert "not an ordinary file" in capped(*command, ok=False, megabytes=3000).stderr
    with pytest.raises(fewvit.FewvitError, match="not an ordinary file"):
        fewvit.count_pixels(data / "a/pipe.png")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("size=100000", "at most 4096"),
        ("size=8x100000", "at most 4096"),
        ("size=4000", "limit of 16,384"),
        ("width=3200000", "at most 4096"),
        ("depth=1000000", "at most 128"),
    ],
)
def test_a_huge_network_is_refused(option, message, photos, tmp_path, cli):
    command = ["index", "build", photos, "--out", tmp_path / "i.fv", *TINY_FLAGS, "-o", option]
    assert message in cli(*command, ok=False).stderr


def test_a_lack_of_memory_is_a_message(photos, tmp_path):
    command = ["index", "build", photos, "--out", tmp_path / "i.fv", "--backbone", "scratch-vit"]
    result = capped(*command, "-o", "width=4096", "-o", "depth=128", ok=False, megabytes=7000)
    assert "Out of memory" in result.stderr


WRONG = [None, [], {}, "x", -1, 0, 1.5, True, [[]], [1], {"a": {}}]


def test_a_malformed_model_is_refused_or_works(model_folder, tmp_path):
    folder, rng = shutil.copytree(model_folder, tmp_path / "model"), random.Random(0)
    text, refused = (folder / "model.json").read_text(), 0
    for _ in range(200):
        whole = json.loads(text)
        parts = [whole["head"], whole["settings"], whole["architecture"]]
        holder = rng.choice([whole, whole, *parts, whole["architecture"]["arguments"]])
        holder[rng.choice(list(holder))] = rng.choice(WRONG)
        (folder / "model.json").write_text(json.dumps(whole, indent=1))
        try:
            assert fewvit.Model.load(folder).embed(picture("a")).shape == (1, 32)
        except fewvit.FewvitError:
            refused += 1
    assert refused > 100
    for broken in ("", "[]", "null", text[:200], text[:30] + '"a": ' + "[" * 10**5):
        (folder / "model.json").write_text(broken)
        with pytest.raises(fewvit.FewvitError, match="model"):
            fewvit.Model.load(folder)


@pytest.mark.parametrize(
    "text",
    [
        "head = ",
        "head = 3",
        "a = " + "[" * 10**5,
        "[size]\nheight = 2",
        "size = [[], 1]",
        "size = [inf, 1]",
        "fit = []",
        "backbone = 2020-01-01",
        "shrinkage = [1]",
        "names = 'perhaps'",
        "#" * 2**21,
    ],
    ids=lambda text: text[:20],
)
def test_a_malformed_recipe_is_refused(text, photos, tmp_path, cli):
    (tmp_path / "mine.toml").write_text(text)
    base = [] if text.startswith("backbone") else ["--backbone", TINY["backbone"]]
    for command in ("index", "build"), ("episode-train",):
        how = ["--out", tmp_path / "out", "--recipe", tmp_path / "mine.toml", *base]
        if text.startswith("names") and command == ("episode-train",):
            continue  # Only an index reads that key.
        assert "Error: " in cli(*command, photos, *how, ok=False).stderr
