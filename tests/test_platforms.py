"""Where fewvit meets its libraries and the system. Other systems' rules are imitated."""

import errno
import json
import os
import shutil
import sqlite3
import stat
import sys
from contextlib import closing
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fewvit
from fewvit import files
from fewvit.answering import codes
from fewvit.encoders import precision
from fewvit.encoders.checkpoint import Checkpoint
from fewvit.store.connection import uri_of
from fewvit.training.loop import make_optimizer
from helpers import FEWVIT, TINY, TINY_FLAGS, picture, process

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's own files")


def test_sgd_survives_a_first_step_that_the_scaler_skips(photos, monkeypatch):
    model = fewvit.train(photos, episodes=1, optimizer="sgd", **TINY)
    optimizer, scaler = make_optimizer(model), torch.amp.GradScaler("cpu")
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    twins = [weight.detach().clone() for weight in weights]
    monkeypatch.setattr(torch, "empty_like", lambda like: torch.full_like(like, torch.nan))
    for factor in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(factor * sum(weight.sum() for weight in weights)).backward()
        scaler.step(optimizer)
        scaler.update()
    for group in optimizer.param_groups:
        for weight in group["params"]:
            before = twins.pop(0)
            expected = before - group["lr"] * (1 + group["weight_decay"] * before)
            torch.testing.assert_close(weight.detach(), expected)


@linux_only
def test_a_rename_is_synced_to_the_disk(photos, tmp_path, monkeypatch):
    events, replace = [], os.replace
    monkeypatch.setattr(
        os, "fsync", lambda fd: events.append(Path(f"/proc/self/fd/{fd}").resolve())
    )
    monkeypatch.setattr(
        os, "replace", lambda old, new: (replace(old, new), events.append(Path(new)))
    )
    files.write_whole(tmp_path / "new/file", b"data")
    assert events[0] == tmp_path and events[2:] == [tmp_path / "new/file", tmp_path / "new"]
    fewvit.Index.build(photos, tmp_path / "i.fv", **TINY)
    assert events[-2:] == [tmp_path / "i.fv", tmp_path]


@pytest.mark.parametrize(
    ("number", "advice"),
    [(errno.EACCES, "permissions"), (errno.EROFS, "can be written"), (errno.ENOSPC, "space")],
)
def test_a_failed_write_gets_the_advice_that_fits(number, advice):
    with pytest.raises(fewvit.FewvitError, match=advice), files.explaining_writes(Path("out")):
        raise OSError(number, "no")


def test_a_model_too_large_for_one_graph_runs_in_torch(photos, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(precision, "MOST_BYTES", 1000)
    index = fewvit.Index.build(photos, tmp_path / "i.fv", **TINY)
    assert "over 2 GB" in caplog.text and index.predict(picture("c")).label == "c"


def test_faiss_takes_one_thread_on_macos(monkeypatch):
    threads = []
    monkeypatch.setitem(sys.modules, "faiss", SimpleNamespace(omp_set_num_threads=threads.append))
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(sys, "platform", "darwin")
    codes.load_faiss()
    assert threads == [1] and os.environ == {"KMP_DUPLICATE_LIB_OK": "TRUE"}


@linux_only
def test_no_open_file_is_replaced_or_deleted_as_windows_forbids(photos, tmp_path, monkeypatch):
    touched, offences = [], []

    def watching(function):
        def call(*paths, **how):
            held = Path("/proc/self/maps").read_text()
            held += "".join(f"{link.resolve()}\n" for link in Path("/proc/self/fd").iterdir())
            touched.extend(paths)
            offences.extend(p for p in paths if f"{p}\n" in held and "fewvit-lock" not in str(p))
            return function(*paths, **how)

        return call

    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, watching(getattr(os, name)))
    out = tmp_path / "model"
    fewvit.train(photos, out, episodes=2, **TINY)
    fewvit.train(photos, out, model=fewvit.Model.load(out), episodes=2, force=True)
    for _ in range(2):
        index = fewvit.Index.build(photos, tmp_path / "i.fv", model=out, force=True)
        fewvit.export(index, tmp_path / "exported", force=True)
    index.rebuild(tune=True, minutes=0.05, keep_photos=True)
    assert touched and not offences


def test_windows_waits_for_a_scanner_to_close_a_file(tmp_path, monkeypatch):
    refusals, replace = [PermissionError()] * 2, os.replace

    def busy(old, new):
        if refusals:
            raise refusals.pop()
        replace(old, new)

    monkeypatch.setattr(os, "replace", busy)
    monkeypatch.setattr(sys, "platform", "win32")
    files.write_whole(tmp_path / "file", b"data")
    assert (tmp_path / "file").read_bytes() == b"data"


def test_sqlite_is_given_no_host_for_a_windows_share():
    share = PureWindowsPath(r"\\nas\shop\a b.fv")
    with pytest.raises(sqlite3.OperationalError, match="authority"):
        sqlite3.connect(f"{share.as_uri()}?mode=memory", uri=True)
    assert uri_of(share) == "file:////nas/shop/a%20b.fv"
    sqlite3.connect(f"{uri_of(share)}?mode=memory", uri=True).close()


def test_a_console_that_lacks_a_script_still_prints(index):
    index.rename("a", "绿茶")
    narrow = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert r"\u7eff\u8336" in process(*FEWVIT, "index", "info", index.path, env=narrow).stdout
    printed = process(*FEWVIT, "index", "info", index.path, "--json", env=narrow).stdout
    assert "绿茶" in json.loads(printed)["classes"]


@linux_only
@pytest.mark.parametrize("release", ["1", "2"])
def test_an_index_answers_where_nothing_can_be_written(release, photos, tmp_path):
    plain_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    if plain_user and not shutil.which("setpriv"):
        pytest.skip("root can write anywhere, and there is no setpriv to give that up")
    folder, work = tmp_path / "disc", tmp_path / "work.fv"
    folder.mkdir()
    path = Path(shutil.copy(Path(__file__).parent / f"formats/{release}/index.fv", folder))

    def run(*arguments, ok=True):
        for each in (*folder.iterdir(), folder):
            each.chmod(stat.S_IRUSR | stat.S_IXUSR)
        cache = os.environ | {"FEWVIT_CACHE": str(folder / "cache")}
        result = process(*plain_user, *FEWVIT, *arguments, ok=ok, env=cache)
        folder.chmod(stat.S_IRWXU)
        return result

    assert "00.png" in run("predict", path, photos / "a/00.png").stdout
    assert "read-only" in run("index", "add", path, "new", photos / "a/00.png", ok=False).stderr
    assert "permissions" in run("index", "build", photos, "--out", folder / "b.fv", ok=False).stderr
    shutil.copyfile(path, work)
    with closing(sqlite3.connect(work, isolation_level=None)) as database:  # An edit, cut short.
        database.executescript(
            "PRAGMA cache_size = 1; BEGIN; UPDATE blobs SET data = zeroblob(1e6)"
        )
        shutil.copyfile(f"{work}-journal", f"{path}-journal")
    assert "index.fv-journal to a writable" in run("index", "info", path, ok=False).stderr


@pytest.mark.parametrize(
    "processor",
    [
        {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]},
        {"image_mean": 0.25, "image_std": 0.75},
        {"do_normalize": False, "image_mean": [0.1, 0.2, 0.3]},
        {"do_rescale": False, "image_mean": [120, 110, 100], "image_std": [60, 50, 40]},
        {"rescale_factor": 1 / 127.5, "image_mean": 1, "image_std": 1},
    ],
)
def test_pixels_are_scaled_as_a_checkpoint_s_processor_would(processor, siglip, photos, tmp_path):
    from transformers import ViTImageProcessor

    folder = shutil.copytree(siglip["backbone"], tmp_path / "checkpoint")
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    model = fewvit.train(photos, episodes=1, backbone=str(folder), size=32)
    ours = model.backbone.normalize(torch.tensor(np.array(picture("a")))[None])
    theirs = ViTImageProcessor(do_resize=False, **processor)(picture("a"), return_tensors="pt")
    torch.testing.assert_close(ours, theirs["pixel_values"], atol=1e-4, rtol=1e-4)


def test_offline_a_file_that_the_cache_never_saw_is_not_taken_for_absent(tmp_path):
    commit, repository = "0" * 40, tmp_path / "models--acme--vit"
    for name, data in {"refs/main": commit, f"snapshots/{commit}/config.json": "{}"}.items():
        files.write_whole(repository / name, data.encode())
    files.write_whole(repository / f".no_exist/{commit}/absent.json", b"")
    script = f"""
from {Checkpoint.__module__} import Checkpoint
print([Checkpoint.named("acme/vit").optional_json(f"{{n}}.json") for n in ("absent", "unseen")])
"""
    offline = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    result = process(sys.executable, "-c", script, env=offline)
    assert "unseen.json of acme/vit is not in" in result.stderr and "absent" not in result.stderr


@pytest.mark.parametrize("head", ["protonet", "matching", "feat", "relation", "frn", "whitened"])
def test_a_head_that_needs_a_support_set_says_so(head, photos, tmp_path, cli):
    command = ["episode-train", photos, "--out", tmp_path / "m", "--head", head, *TINY_FLAGS]
    assert "sampling=episodes" in cli(*command, "-o", "sampling=batches", ok=False).stderr
