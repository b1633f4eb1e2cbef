"""Crashes, full disks, rivals and damaged files, with real processes and files."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fewvit
from helpers import FEWVIT, ROOT, TINY, picture, probabilities, process

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's process limits")


@linux_only
def test_kills_leave_the_old_state_or_the_new(tmp_path):
    printed = process(
        sys.executable,
        ROOT / "benchmarks/kills.py",
        18,
        env=os.environ | {"FEWVIT_WORK": str(tmp_path)},
    )
    assert [json.loads(line)["kills"] for line in printed.stdout.splitlines()] == [18] + [2] * 13


@linux_only
def test_a_full_disk_loses_nothing(index, photos, strangers, model_folder, tmp_path):
    import resource

    model = shutil.copytree(model_folder, tmp_path / "model")
    before = {path: path.read_bytes() for path in (index.path, model / "model.json")}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for write in (
        lambda: index.add("x", strangers),
        lambda: fewvit.Index.build(strangers, index.path, force=True, **TINY),
        lambda: fewvit.train(photos, model, force=True, episodes=1, **TINY),
    ):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))  # Writes past this fail.
        try:
            with pytest.raises(fewvit.FewvitError, match=r"is full|Free some space"):
                write()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert index.info()["images"] == 48 and fewvit.Model.load(model).labels
    assert {path: path.read_bytes() for path in before} == before
    assert not list(tmp_path.rglob("*partial*"))


def test_four_writers_at_once_and_a_long_lived_reader(index, strangers):
    assert index.predict(strangers / "x/00.png").label in "abcdef"
    commands = ([*FEWVIT, "index", "add", index.path, name, strangers / name] for name in "wxyz")
    writers = [
        subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}) for command in commands
    ]
    assert [writer.wait(300) for writer in writers] == [0] * 4
    assert index.info()["images"] == 68 and index.predict(strangers / "x/00.png").label == "x"


def test_a_long_lived_reader_follows_a_rebuild_with_another_model(index, strangers):
    index.predict(picture("a"))
    rebuilt = fewvit.Index.build(strangers, index.path, force=True, **TINY | {"width": 64})
    assert index.predict(picture("x")) == rebuilt.predict(picture("x"))


def test_threads_predict_while_another_adds(index, photos):
    done = threading.Event()

    def predict():
        sizes = []
        while not done.is_set() or not sizes:
            sizes.append(len(index.predict(photos / "a/00.png", top=99).top))
        return sizes

    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(predict) for _ in range(3)]
        try:
            for number in range(5):
                index.add(f"n{number}", picture(f"n{number}"))
        finally:
            done.set()
    assert all(reader.result() == sorted(reader.result()) for reader in readers)
    assert len(index.predict(photos / "a/00.png", top=99).top) == 11


def test_a_failed_rebuild_leaves_the_old_index(index, tmp_path):
    before = index.path.read_bytes()
    with pytest.raises(fewvit.FewvitError, match="absent"):
        fewvit.Index.build(
            {"a": [picture("a"), tmp_path / "absent.png"]},
            index.path,
            force=True,
            strict=True,
            **TINY,
        )
    assert index.path.read_bytes() == before and list(tmp_path.iterdir()) == [index.path]


def edit(path, sql):
    with sqlite3.connect(path) as database:
        database.execute(sql)
    database.close()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: os.truncate(path, 50_000), "is damaged"),
        (lambda path: path.write_bytes(b"x" * 5000), "not a fewvit index"),
        (lambda path: path.write_bytes(b""), "not a fewvit index"),
        (lambda path: edit(path, "PRAGMA application_id = 1"), "not a fewvit index"),
        (lambda path: edit(path, "PRAGMA user_version = 4"), "Upgrade fewvit"),
        (
            lambda path: edit(path, "UPDATE blobs SET data = x'00' WHERE name = 'main/graph'"),
            "checksum",
        ),
    ],
)
def test_a_bad_index_gets_a_short_message(damage, message, index, photos, cli):
    damage(index.path)
    assert message in cli("predict", index.path, photos / "a", ok=False).stderr


def test_a_truncated_index_can_be_rebuilt(index, photos):
    os.truncate(index.path, 50_000)
    assert fewvit.Index.build(photos, index.path, force=True, **TINY).info()["images"] == 48


def test_a_bad_model_gets_a_short_message(model_folder, tmp_path):
    folder = shutil.copytree(model_folder, tmp_path / "m")
    manifest, (weights,) = folder / "model.json", folder.glob("weights*")
    text = manifest.read_text()
    for damage, message in [
        (lambda: os.truncate(weights, 100), "do not match their checksum"),
        (weights.unlink, "is damaged"),
        (lambda: manifest.write_text(text.replace('"format": 1', '"format": 2')), "Upgrade fewvit"),
        (lambda: manifest.write_text(text[:200]), "is damaged"),
        (lambda: manifest.write_text("{}"), "not a finished fewvit model"),
    ]:
        damage()
        with pytest.raises(fewvit.FewvitError, match=message):
            fewvit.Model.load(folder)


def test_a_corrupt_or_unwritable_cache_changes_no_answer(photos, later, tmp_path, monkeypatch):
    def answers():
        return probabilities(
            fewvit.Index.build(photos, tmp_path / "i.fv", force=True, **TINY), later
        )

    monkeypatch.setenv("FEWVIT_CACHE", str(tmp_path / "cache"))
    expected = answers()
    for entry in filter(os.path.isfile, (tmp_path / "cache").rglob("*")):
        data = entry.read_bytes()
        entry.write_bytes(data[:20] + bytes(9) + data[29:])
    assert np.array_equal(answers(), expected)
    monkeypatch.setenv("FEWVIT_CACHE", str(tmp_path / "i.fv/cache"))
    assert np.array_equal(answers(), expected)


@linux_only
def test_a_read_only_index_and_cache_answer_but_refuse_edits(index, photos, tmp_path):
    # Root ignores file modes, unless it gives up that power.
    user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    there = {"env": os.environ | {"FEWVIT_CACHE": str(tmp_path)}}
    index.path.chmod(0o444)
    tmp_path.chmod(0o555)
    try:
        assert "Accuracy" in process(*user, *FEWVIT, "evaluate", index.path, photos, **there).stdout
        assert (
            "read-only"
            in process(*user, *FEWVIT, "index", "rename", index.path, "a", "z", ok=False).stderr
        )
    finally:
        tmp_path.chmod(0o755)


def test_no_network_and_no_cached_weights(photos, tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    printed = process(
        *FEWVIT, "index", "build", photos, "--out", tmp_path / "i.fv", ok=False, env=offline
    )
    assert "Cannot download the backbone 'google/siglip2-base-patch16-224'" in printed.stderr


def test_no_network_with_cached_weights(real_data, monkeypatch):
    from fewvit.networks.sources import create_backbone
    from fewvit.settings import Settings

    online = create_backbone(Settings()).pinned
    monkeypatch.setattr("socket.socket", None)
    assert create_backbone(Settings()).pinned == online


def test_a_worker_killed_while_it_draws_a_bar_holds_up_nobody():
    script = """if True:
        import os, signal
        from fewvit.progress import progress_bar
        lock = progress_bar("", 1).get_lock()
        if not os.fork():
            lock.acquire()
            os._exit(0)
        os.wait()
        signal.alarm(20)
        print(*progress_bar("", 2, iterable="ab"))
    """
    assert process(sys.executable, "-c", script).stdout == "a b\n"
