"""Two real processes that talk over gloo, on loopback."""

import json
import os
import socket
import subprocess
import sys

import torch

import fewvit
from helpers import PLAIN_STEPS, ROOT, TINY, TINY_FLAGS, flags, process, weights, write_classes

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def exit_codes(*arguments, **variables):
    """Start what torchrun would, and wait for it."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    shared = os.environ | LOOPBACK | meeting | variables | {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, ROOT / "tests/rank.py", *map(str, arguments), "--device", "cpu"]
    ranks = [subprocess.Popen(command, env=shared | {"RANK": rank}) for rank in "01"]
    try:
        return [rank.wait(300) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_two_ranks_resume_and_make_the_update_of_one_process(photos, tmp_path):
    settings = PLAIN_STEPS | {"lr": 0.003, "head_lr": 0, "episodes": 60}
    command = ["episode-train", photos, "--out", tmp_path, *flags(settings)]
    assert exit_codes(*command, STOP_AT="21") == [130, 130]  # Only rank 1 draws odd episodes.
    assert exit_codes(*command, "--resume") == [0, 0]
    alone = fewvit.train(photos, accumulate=2, **settings)
    torch.testing.assert_close(
        weights(fewvit.Model.load(tmp_path)), weights(alone), atol=1e-4, rtol=0
    )


def test_two_ranks_fail_together(photos, tmp_path, capfd):
    diverging = flags(PLAIN_STEPS | {"lr": 1e30})
    assert exit_codes("episode-train", photos, "--out", tmp_path, *diverging) == [1, 1]
    assert "the loss turned NaN" in capfd.readouterr().err


def test_torchrun_shares_the_embedding_of_a_build(tmp_path):
    data = write_classes(tmp_path / "data", "abc", 100)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", ROOT / "tests/rank.py"]
    build = ["index", "build", data, "--out", tmp_path / "two.fv", *TINY_FLAGS, "--device", "cpu"]
    printed = json.loads(process(*torchrun, *build, "--json", env=os.environ | LOOPBACK).stdout)
    alone = fewvit.Index.build(data, tmp_path / "one.fv", device="cpu", **TINY).info()
    assert printed["classes"] == alone["classes"] and printed["calibration"] == alone["calibration"]
