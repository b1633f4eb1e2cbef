"""The papers' table of Omniglot: python benchmarks/papers.py [PART...]"""

import copy
import json
import tarfile
import time
from pathlib import Path
from statistics import median

import torch
from easyfsl.methods import PrototypicalNetworks
from torch import nn

from common import DATA, WORK, fewvit, main, show, trained
from fewvit.networks.conv4 import ConvBlocks

ROUNDS, STEPS = 3, 40
WAYS, QUERIES = 60, 5


def split(name: str) -> Path:
    if not (folder := WORK / "vinyals" / name).exists():
        with tarfile.open(DATA / "omniglot/vinyals.tar.xz") as archive:
            archive.extractall(folder.parent, filter="data")
    return folder


def table(recipe: str, *flags: object) -> None:
    model = trained(recipe, split("train"), "--recipe", recipe, *flags)
    for ways in (5, 20):
        shape = ["--ways", ways, "--shots", "1,5", "--queries", 5, "--episodes", 1000, "--turns"]
        for row in fewvit("episode-eval", split("test"), "--model", model, *shape):
            figures = {key: row[key] for key in ("accuracy", "interval")}
            show(f"{recipe}, {ways}-way {row['shots']}-shot", **figures)


def protonet() -> None:
    table("protonet-paper")


def matching() -> None:
    table("matching-paper")


def best() -> None:
    table("omniglot", "--val", split("val"))


def step() -> None:
    """fewvit's step also samples, turns, logs and saves. easyfsl's images are ready for it."""

    def theirs(network: nn.Module, inputs: torch.Tensor, half: bool) -> float:
        method = PrototypicalNetworks(nn.Sequential(network, nn.Flatten()))
        optimizer, labels = torch.optim.Adam(method.parameters()), torch.arange(WAYS)
        began = time.perf_counter()
        for _ in range(STEPS):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=half):
                method.process_support_set(inputs[:WAYS], labels)
                loss = nn.functional.cross_entropy(method(inputs[WAYS:]), labels.repeat(QUERIES))
            loss.backward()
            optimizer.step()
        return (time.perf_counter() - began) / STEPS

    def ours(half: bool) -> float:
        flags = ["--recipe", "protonet-paper", "--episodes", 2 * STEPS, "-o", f"amp={half}"]
        fewvit("episode-train", split("val"), "--out", out := WORK / "step", "--force", *flags)
        log = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        first, last = log[len(log) // 4], log[-1]
        return (last["seconds"] - first["seconds"]) / (last["episode"] - first["episode"])

    network, images = ConvBlocks(64), torch.rand(WAYS * (1 + QUERIES), 3, 28, 28)
    last = images.contiguous(memory_format=torch.channels_last)
    sides = {
        "easyfsl as it comes": lambda: theirs(copy.deepcopy(network), images, False),
        "easyfsl, channels last in bf16": lambda: theirs(copy.deepcopy(network), last, True),
        "fewvit in fp32": lambda: ours(False),
        "fewvit": lambda: ours(True),
    }
    rounds = [[side() for side in sides.values()] for _ in range(ROUNDS)]
    for name, seconds in zip(sides, zip(*rounds, strict=True), strict=True):
        show(name, seconds=median(seconds))


if __name__ == "__main__":
    main(protonet, matching, best, step)
