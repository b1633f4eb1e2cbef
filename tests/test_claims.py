"""Outputs replace only what fewvit wrote, and only one command writes each."""

import json
import os
import shutil
import sqlite3
import sys
from contextlib import closing

import pytest
import safetensors.torch
import torch
from PIL.PngImagePlugin import PngInfo

import fewvit
from fewvit.training import loop
from helpers import FEWVIT, TINY, TINY_FLAGS, picture, process

MENTIONS = "FViT, fewvit report, fewvit explain, fewvit model, fewvit export"


def test_out_needs_force_and_spares_what_fewvit_did_not_write(index, photos, tmp_path, cli):
    (tmp_path / "folder").mkdir()
    theirs = [tmp_path / "file", tmp_path / "folder/model.json", tmp_path / "folder/config.json"]
    for path in theirs:
        path.write_text("precious")
    commands = [
        ["index", "build", photos, *TINY_FLAGS, "--out"],
        ["episode-train", photos, *TINY_FLAGS, "--episodes", 1, "--out"],
        ["export", index.path, "--out"],
        ["explain", index.path, photos / "a/00.png", "--out"],
        ["evaluate", index.path, photos, "--report"],
        ["heads", "new", "fresh", "--out"],
    ]
    for number, command in enumerate(commands):
        cli(*command, out := tmp_path / f"out{number}")
        if out.is_dir():
            theirs.append(out / "notes.txt")
            theirs[-1].write_text("precious")
        assert "Add --force" in cli(*command, out, ok=False).stderr
        cli(*command, out, "--force")
        for foreign in ("file", "folder", "file/below"):
            cli(*command, tmp_path / foreign, "--force", ok=False)
    cli("demo", "--out", tmp_path / "folder", "--force", ok=False)
    assert {path.read_text() for path in theirs} == {"precious"}


def test_a_file_that_mentions_fewvit_is_not_fewvits(index, photos, tmp_path, cli):
    theirs = tmp_path / "theirs"
    theirs.mkdir()
    (theirs / "labels.csv").write_text(f'path,label\n{photos}/a/00.png,"{MENTIONS}"\n')
    (theirs / "page.html").write_text("<!doctype html><title>fewvit report</title>")
    (theirs / "aligned").write_text("x" * 68 + "FViT" + "x" * 9000)
    notes = PngInfo()
    notes.add_text("Comment", MENTIONS)
    picture("a").save(theirs / "photo.png", pnginfo=notes)
    with closing(sqlite3.connect(theirs / "other.db")) as database:
        database.execute(f"CREATE TABLE '{MENTIONS}' (x)")
    before = {path: path.read_bytes() for path in theirs.iterdir()}
    for path in before:
        for command in (
            ["index", "build", theirs / "labels.csv", *TINY_FLAGS, "--out"],
            ["evaluate", index.path, photos, "--report"],
            ["explain", index.path, photos / "a/00.png", "--out"],
        ):
            assert "leaves it alone" in cli(*command, path, "--force", ok=False).stderr
    assert {path: path.read_bytes() for path in theirs.iterdir()} == before


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metrics.jsonl", b'{"episode": 1, "reward": 3.5}\n'),
        ("model.json", json.dumps({"note": MENTIONS, "kind": "other"}).encode()),
        ("config.json", json.dumps([MENTIONS]).encode()),
        ("pyproject.toml", b"[project]\n# Started with `fewvit heads new`.\n"),
        ("checkpoint.safetensors", safetensors.torch.save({"fewvit": torch.ones(1)})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_tools_folder_is_left_alone(name, content, index, photos, tmp_path, cli):
    (theirs := tmp_path / "theirs").mkdir()
    (theirs / name).write_bytes(content)
    for command in (
        ["episode-train", photos, *TINY_FLAGS, "--episodes", 1, "--resume"],
        ["episode-train", photos, *TINY_FLAGS, "--episodes", 1, "--force"],
        ["export", index.path, "--force"],
        ["heads", "new", "fresh", "--force"],
    ):
        assert "leaves it alone" in cli(*command, "--out", theirs, ok=False).stderr
    assert [path.read_bytes() for path in theirs.iterdir()] == [content]


def test_a_run_that_left_only_its_log_resumes(model_folder, photos, tmp_path):
    shutil.copy(model_folder / "metrics.jsonl", tmp_path)
    assert fewvit.train(photos, tmp_path, resume=True, episodes=1, **TINY).summary["episodes"] == 1


@pytest.mark.skipif(sys.platform == "win32", reason="it makes a pipe and a link")
def test_a_pipe_and_a_dangling_link_are_left_alone(photos, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("unmounted")
    for name in ("pipe", "link"):
        with pytest.raises(fewvit.FewvitError, match="leaves it alone"):
            fewvit.Index.build(photos, tmp_path / name, force=True, **TINY)
    assert (tmp_path / "pipe").is_fifo() and (tmp_path / "link").is_symlink()


def data_that_first(action):
    """Labelled images that are read only once their command has claimed its output."""
    action()
    yield from ((picture(label, n), label) for label in "abcd" for n in range(4))


def build(data, out, **how):
    fewvit.Index.build(data, out, **TINY, **how)


def train(data, out, **how):
    fewvit.train(data, out, episodes=2, **TINY, **how)


@pytest.mark.parametrize(
    ("write", "command"), [(build, ["index", "build"]), (train, ["episode-train"])]
)
def test_only_one_command_at_a_time_writes_an_output(write, command, photos, tmp_path):
    out, refusals = tmp_path / "out", []

    def rivals():
        other = process(*FEWVIT, *command, photos, *TINY_FLAGS, "--out", out, "--force", ok=False)
        with pytest.raises(fewvit.FewvitError) as own:
            write(photos, tmp_path / "elsewhere/../out", force=True)
        refusals.extend([other.stderr, str(own.value)])

    write(data_that_first(rivals), out)
    assert ["Another fewvit command is writing" in text for text in refusals] == [True, True]
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize("write", [build, train])
@pytest.mark.parametrize("force", [False, True])
def test_a_file_that_appears_meanwhile_is_left_alone(write, force, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(fewvit.FewvitError, match="leaves it alone"):
        write(data_that_first(lambda: out.write_text("precious")), out, force=force)
    assert out.read_text() == "precious" and list(tmp_path.iterdir()) == [out]


def test_an_index_or_a_report_that_appears_meanwhile_needs_force(index, photos, tmp_path):
    out, page = tmp_path / "out", tmp_path / "page.html"
    with pytest.raises(fewvit.FewvitError, match="Add --force"):
        build(data_that_first(lambda: shutil.copy(index.path, out)), out)
    assert out.read_bytes() == index.path.read_bytes()
    fewvit.evaluate(index, photos, report=out.with_name("first.html"))
    data = data_that_first(lambda: shutil.copy(out.with_name("first.html"), page))
    with pytest.raises(fewvit.FewvitError, match="Add --force"):
        fewvit.evaluate(index, data, report=page)


def test_a_model_that_appears_during_training_is_left_alone(
    model_folder, photos, tmp_path, monkeypatch
):
    run = loop.Loop.train

    def run_then_copy(self):
        run(self)
        shutil.copy(model_folder / "model.json", tmp_path)

    with monkeypatch.context() as patch:
        patch.setattr(loop.Loop, "train", run_then_copy)
        with pytest.raises(fewvit.FewvitError, match="appeared during training"):
            train(photos, tmp_path)
    assert (tmp_path / "model.json").read_bytes() == (model_folder / "model.json").read_bytes()
    (tmp_path / "model.json").unlink()
    train(photos, tmp_path, resume=True)
    assert fewvit.Model.load(tmp_path).summary["episodes"] == 2


def test_a_picture_that_appears_during_training_is_left_alone(photos, tmp_path, monkeypatch):
    run = loop.Loop.train

    def run_then_draw(self):
        run(self)
        (tmp_path / "curves.png").write_text("mine")

    monkeypatch.setattr(loop.Loop, "train", run_then_draw)
    train(photos, tmp_path)
    assert (tmp_path / "curves.png").read_text() == "mine" and fewvit.Model.load(tmp_path).labels
