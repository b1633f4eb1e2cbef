"""The demo runs from an installed wheel, and the manual's examples run on what it leaves."""

import json
import os
import re
import shlex
import shutil
import sys

import pytest

from helpers import ROOT, process
from serving import serving

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- ([^\n]*) -->\n)?^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def install(source, folder):
    """Install outside the checkout, and return a function that runs that copy."""
    process(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        folder / "site",
        source,
    )
    there = {
        "cwd": folder,
        "env": os.environ | {"PYTHONPATH": str(folder / "site"), "HF_HUB_OFFLINE": "1"},
    }
    script = "import fewvit as a, fewvit_heads as b, fewvit_episodes as c; print(a, b, c)"
    assert process(sys.executable, "-c", script, **there).stdout.count(str(folder / "site")) == 3
    return lambda *arguments: process(folder / "site/bin/fewvit", *arguments, **there).stdout


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    process(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    run = install(next(folder.glob("*.whl")), folder)
    return folder, run("demo"), run


def test_the_demo_runs_from_a_wheel(demo):
    folder, printed, _ = demo
    assert float(re.search(r"never trained on: ([\d.]+)%", printed)[1]) > 50  # Twice chance.
    assert (folder / "site/fewvit/evaluation/report.html.j2").exists()
    assert (folder / "site/fewvit/server/page/vendor/preact.js").exists()
    assert not {"plugins", "episodes", "tests"} & {
        path.name for path in (folder / "site").iterdir()
    }


def test_a_wheel_tunes_and_serves(demo):
    folder, _, run = demo
    build = ["index", "build", "demo/new", "--model", "demo/model", "--out", "tuned.fv"]
    assert json.loads(run(*build, "--tune", "--minutes", "0.1", "--json"))["tuning"]
    installed = {"PYTHONPATH": str(folder / "site"), "PYTHONSAFEPATH": "1"}
    with serving(folder / "tuned.fv", **installed) as server:
        photo = (folder / "demo/new/seven/01.png").read_bytes()
        (answer,) = server.ok("POST", "/v1/predict", content=photo)["results"]
        assert answer["label"] == "seven"
        assert "<title>" in server.get("/").text


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_it_installs_from_a_git_url(tmp_path):
    assert "omniglot" in install(f"git+{ROOT.as_uri()}", tmp_path)("recipes")


def examples(page):
    blocks = BLOCK.findall(page.read_text())
    return [
        (note, kind, code) for note, kind, code in blocks if note != "not run" and kind != "text"
    ]


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, demo, tmp_path, monkeypatch, cli):
    shutil.copytree(demo[0] / "demo", tmp_path / "demo")
    monkeypatch.chdir(tmp_path)
    for note, kind, code in examples(page):
        if note.startswith("file: "):
            (tmp_path / note.removeprefix("file: ")).write_text(code)
        elif kind == "python":
            exec(code, {"__name__": "__main__"})
        else:
            for program, *arguments in map(shlex.split, code.splitlines()):
                assert program == "fewvit" and cli(*arguments).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_reference_is_current():
    made = process(sys.executable, ROOT / "docs/reference.py").stdout
    assert (ROOT / "docs/reference.md").read_text().split() == made.split()
