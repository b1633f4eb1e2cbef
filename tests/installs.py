"""What users install: the wheel, plain and lite, each in a clean environment with no extra.

`make test-installs` runs this file, which `make test` leaves out.
"""

import json
import shutil
import sys

import pytest

from helpers import ROOT, process
from parts import SPOT, write_parts
from scenes import scene, write_video
from serving import serving

LEFT_OUT = "needs torch, which the lite install leaves out"


def install(source, folder):
    """Return a function that runs the installed command, away from the checkout."""
    process(sys.executable, "-m", "venv", folder / "venv")
    process(folder / "venv/bin/pip", "install", "--no-compile", source)

    def run(*arguments, ok=True):
        result = process(run.command, *arguments, ok=ok, cwd=folder)
        return (
            list(map(json.loads, result.stdout.splitlines())) if "--json" in arguments else result
        )

    run.command = folder / "venv/bin/fewvit"
    return run


@pytest.fixture(scope="module")
def clothes(real_data, tmp_path_factory):
    """One photo of each class to enrol, and others for later. The hats are kept apart."""
    folder = tmp_path_factory.mktemp("clothes")
    for source in sorted((real_data / "clothing/train").iterdir()):
        first, *others = sorted(source.iterdir())
        parts = {"hats" if source.name == "hat" else "first": [first], "later": others[5:8]}
        for part, photos in (parts | {"calibration": others[:1]}).items():
            (folder / part / source.name).mkdir(parents=True)
            for photo in photos:
                shutil.copy(photo, folder / part / source.name)
    return folder


@pytest.fixture(scope="module")
def built(clothes, tmp_path_factory):
    """The index that the plain install builds, what it says of it, and its answers."""
    folder = tmp_path_factory.mktemp("plain")
    plain, index = install(ROOT, folder), folder / "shop.fv"
    (facts,) = plain("index", "build", clothes / "first", "--out", index, "--names", "--json")
    answers = plain("predict", index, clothes / "later", "--json")
    shutil.rmtree(folder / "venv")  # It is gigabytes.
    return index, facts, answers


@pytest.fixture(scope="module")
def lite(tmp_path_factory):
    return install(ROOT / "lite", tmp_path_factory.mktemp("lite"))


def test_the_plain_install_builds_with_names_and_predicts(built):
    _, facts, answers = built
    assert [each["name"] for each in facts["encoders"]] == ["main", "second"]
    assert facts["names_weight"] > 0 and all(each["revision"] for each in facts["encoders"])
    right = [
        f"/{each['label']}/" in each["path"] for each in answers if "/hat/" not in each["path"]
    ]
    assert sum(right) > 0.75 * len(right)  # The photos alone get about two thirds.


def test_the_lite_install_answers_edits_and_serves(built, lite, clothes, tmp_path):
    index = shutil.copy(built[0], tmp_path)
    assert lite("predict", index, clothes / "later", "--json") == built[2]
    assert lite("index", "add", index, "hat", clothes / "hats", "--json")[0]["classes"]["hat"] == 1
    assert lite("index", "calibrate", index, clothes / "calibration", "--json")[0]["images"] == 10
    (figures,) = lite("evaluate", index, clothes / "later", "--report", "report.html", "--json")
    assert figures["accuracy"] > 0.75 and figures["recall"]["hat"] > 0.5
    assert lite("index", "sync", index, clothes / "calibration", "--json")[0]["added"] == 10
    assert "sync" in lite("index", "undo", index).stdout
    assert lite("review", index, clothes / "hats", "--json")[0]["suggestion"] == "hat"
    hat = next(clothes.glob("later/hat/*")).read_bytes()
    with serving(index, program=[lite.command]) as server:
        assert server.ok("POST", "/v1/photos?label=hat", content=hat) == {"added": 1}
        assert server.ok("POST", "/v1/predict", content=hat)["results"][0]["label"] == "hat"
        assert "suspects" in server.ok("GET", "/v1/suspects") and "<title>" in server.get("/").text


def test_the_lite_install_detects_in_a_video(saved_finder, lite, tmp_path):
    clip = write_video(tmp_path / "clip.mp4", [scene("abb", 60)[0]] * 2)
    outputs = "--draw", tmp_path / "drawn", "--labels", tmp_path / "labels", "--format", "yolo"
    frames = lite("detect", saved_finder, clip, *outputs, "--json")
    assert [frame["counts"] for frame in frames] == [{"a": 1, "b": 2}] * 2
    assert len(list(tmp_path.glob("drawn/*.jpg"))) == 2


def test_the_lite_install_inspects_explains_and_mends(line, lite, tmp_path):
    (odd,) = write_parts(tmp_path / "odd", [200], spot=SPOT).iterdir()
    assert lite("explain", line.path, odd, "--out", tmp_path / "where.png", "--json")[0]["unknown"]
    lite("index", "add", line.path, "good", odd)
    assert lite("predict", line.path, odd, "--json")[0]["unknown"] is False


@pytest.mark.parametrize(
    "command",
    [
        "index build DATA --out new.fv",
        "index rebuild INDEX",
        "serve new.fv --port 0",
        "predict INDEX PHOTO --device cuda",
        "predict DATA PHOTO",
        "explain INDEX PHOTO --out why.png",
        "export INDEX --out exported",
        "check DATA --embed",
        "episode-train DATA --out model",
        "episode-eval DATA",
        "heads list",
        "heads check protonet",
        "demo",
    ],
)
def test_the_lite_install_says_in_one_line_what_else_needs(command, built, lite, clothes):
    given = {"INDEX": built[0], "DATA": clothes / "first", "PHOTO": next(clothes.glob("hats/*/*"))}
    error = lite(*(given.get(word, word) for word in command.split()), ok=False).stderr
    assert LEFT_OUT in error.splitlines()[-1]
