"""fewvit against baseline.py, interleaved: python benchmarks/speed.py [PART...]

Ratios are medians over ROUNDS pairs of runs (3 unless the variable is set).
"""

import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image

import baseline
import fewvit as api
from common import DATA, FAST, FEWVIT, GROCERY, WORK, Finished, fewvit, indexed, main, run, show
from fewvit.networks.sources import create_backbone
from fewvit.settings import Settings
from fewvit.tensors import pack_tensors
from fewvit.training.episodes import draw_episodes, right_answers
from fewvit_episodes import EpisodeSampler
from fewvit_heads.protonet import ProtoNet

ROUNDS = int(os.environ.get("ROUNDS", 3))
BASELINE = [sys.executable, Path(baseline.__file__)]
WEIGHTS, CACHE = WORK / "timm.safetensors", WORK / "speed-cache"


def summarise(work: str, pairs: list[tuple[float, float]]) -> None:
    theirs, ours = map(median, zip(*pairs, strict=True))
    show(work, ratio=median(a / b for a, b in pairs), baseline=theirs, fewvit=ours, pairs=pairs)


def compare(work: str, theirs: Callable[[], float], ours: Callable[[], float]) -> None:
    summarise(work, [(theirs(), ours()) for _ in range(ROUNDS)])


def linked(name: str, photos: list[Path]) -> Path:
    """Gather photos in one flat set of class folders."""
    folder = WORK / name
    shutil.rmtree(folder, ignore_errors=True)
    for photo in photos:
        (folder / photo.parent.name).mkdir(parents=True, exist_ok=True)
        (folder / photo.parent.name / f"{photo.parts[-4]}-{photo.name}").symlink_to(photo)
    return folder


def time_builds(work: str, folder: Path) -> None:
    """Time whole processes. A build of two photos, taken off each side, leaves the steady state."""

    def ours(data: Path) -> float:
        shutil.rmtree(CACHE / "embeddings", ignore_errors=True)
        out = ["--out", WORK / "speed.fv", "--force", *FAST]
        return run(*FEWVIT, "index", "build", data, *out, FEWVIT_CACHE=CACHE).seconds

    def theirs(data: Path) -> float:
        return run(*BASELINE, "build", WEIGHTS, data, WORK / "flat").seconds

    two = linked("two", sorted(GROCERY.rglob("01.jpg"))[:2])
    ours(two)  # The first build compiles the model.
    idle = [median(side(two) for _ in range(3)) for side in (theirs, ours)]
    pairs = [(theirs(folder), ours(folder)) for _ in range(ROUNDS)]
    summarise(f"{work}, whole process", pairs)
    summarise(f"{work}, steady state", [(a - idle[0], b - idle[1]) for a, b in pairs])


def build() -> None:
    time_builds("index build, 1,620 photos", linked("all", sorted(GROCERY.rglob("*.jpg"))))
    # The same method on each side's embeddings: enrol train/, and name test/.
    features, targets, paths = torch.load(WORK / "flat.features")
    labels, test = (
        torch.tensor(targets),
        torch.tensor([Path(p).name.startswith("test") for p in paths]),
    )
    named = torch.cdist(features[test], api.class_means(features[~test], labels[~test])).argmin(1)
    os.environ["FEWVIT_CACHE"] = str(CACHE)
    index = indexed(GROCERY / "train", "--head", "protonet", *FAST)
    ours = fewvit("evaluate", index, GROCERY / "test")
    show(
        "ProtoNet accuracy",
        baseline=(named == labels[test]).float().mean().item(),
        fewvit=ours["accuracy"],
    )


def large_photos() -> None:
    folder = linked("12mp", sorted((GROCERY / "train").rglob("0[1-3].jpg")))
    for link in list(folder.rglob("*.jpg")):
        photo = Image.open(link).resize((4000, 3000), Image.Resampling.BILINEAR)
        link.unlink()
        photo.save(link, quality=92)
    time_builds("index build, 243 JPEGs of 12 MP", folder)


def predict() -> None:
    """Use the indexes of the last build."""
    photo = next(GROCERY.rglob("*.jpg"))
    pairs: list[tuple[Finished, Finished]] = [
        (
            run(*BASELINE, "predict", WEIGHTS, WORK / "flat", photo),
            run(*FEWVIT, "predict", WORK / "speed.fv", photo),
        )
        for _ in range(2 * ROUNDS + 1)
    ]
    asked = [*FEWVIT, "predict", WORK / "speed.fv", photo]
    theirs = median(first.seconds for first, _ in pairs)
    ours = median(run(*asked, FEWVIT_ENGINE="onnxruntime").seconds for _ in pairs)
    show("one predict in ONNX Runtime", ratio=theirs / ours, fewvit=ours)
    with tempfile.TemporaryDirectory() as empty:
        show("one predict that compiles", fewvit=run(*asked, FEWVIT_CACHE=empty).seconds)
    for measure in ("seconds", "megabytes"):
        figures = [(getattr(a, measure), getattr(b, measure)) for a, b in pairs]
        summarise(f"one predict, {measure}", figures)


def costs() -> None:
    """What each recipe costs on 81 classes of 5 photos, from an empty cache, once downloaded."""
    index, photos = WORK / "costs.fv", sorted((GROCERY / "test/novel/Lemon").iterdir())
    for flags in ((), FAST):
        shutil.rmtree(CACHE, ignore_errors=True)
        command = ["index", "build", GROCERY / "train", "--shots", 5, "--out", index, "--force"]
        built = run(*FEWVIT, *command, *flags, FEWVIT_CACHE=CACHE)
        answered = [run(*FEWVIT, "predict", index, p, FEWVIT_CACHE=CACHE) for p in photos[5:]]
        show(
            " ".join(["costs", *flags]),
            build_seconds=built.seconds,
            build_mebibytes=built.megabytes,
            predict_seconds=median(one.seconds for one in answered),
            predict_mebibytes=max(one.megabytes for one in answered),
            index_megabytes=index.stat().st_size / 1e6,
            cache_megabytes=megabytes_in(CACHE),
        )


def adding() -> None:
    """Whole processes that predict a photo and then add it, with no cached embedding."""
    for domain, folder in (("clothing", "hat"), ("grocery", "novel/Lemon")):
        index, pairs = indexed(DATA / domain / "train", "--shots", 5), []
        for photo in sorted((DATA / domain / "test" / folder).iterdir())[: 2 * ROUNDS + 1]:
            shutil.rmtree(CACHE / "embeddings", ignore_errors=True)
            answered = run(*FEWVIT, "predict", index, photo, FEWVIT_CACHE=CACHE)
            added = run(*FEWVIT, "index", "add", index, folder, photo, FEWVIT_CACHE=CACHE)
            pairs.append([added[1:], answered[1:]])
        add, predict = np.median(pairs, 0).tolist()
        ratios = np.median(np.divide(*np.swapaxes(pairs, 0, 1)), 0).tolist()
        show(f"adding to {domain}: seconds and MiB", add=add, predict=predict, ratios=ratios)


def sizes() -> None:
    """The first download, and the lite install."""
    with tempfile.TemporaryDirectory() as scratch:
        hub, lite = Path(scratch, "hub"), Path(scratch, "lite")
        build = ["index", "build", DATA / "coffee/train", "--shots", 1, "--out", f"{scratch}/i.fv"]
        run(*FEWVIT, *build, HF_HOME=hub)
        run(sys.executable, "-m", "venv", lite)
        run(lite / "bin/pip", "install", "--quiet", Path(__file__).parent.parent / "lite")
        show("megabytes", download=megabytes_in(hub), lite=megabytes_in(lite))


def megabytes_in(folder: Path) -> float:
    return sum(path.lstat().st_size for path in folder.rglob("*")) / 1e6


def training() -> None:
    """Seconds an episode: 16-way 1-shot 2-query, the last 2 blocks, once the cache is full."""

    def theirs(episodes: int = 3) -> float:
        model = baseline.network(WEIGHTS)
        data = baseline.datasets.ImageFolder(GROCERY / "train/base", baseline.TRANSFORM)
        sampler = EpisodeSampler(list(map(str, data.targets)), 16, 1, 2)
        draws = [[*sampler[i].support, *sampler[i].query] for i in range(episodes)]
        optimizer = torch.optim.AdamW(model.blocks[-2:].parameters(), 1e-4)
        batches = list(
            torch.utils.data.DataLoader(data, batch_sampler=draws)
        )  # Decoding is not timed.
        began = time.perf_counter()
        for images, _ in batches:
            with torch.no_grad():
                state = model.blocks[:-2](model._pos_embed(model.patch_embed(images)))
            features = model.norm(model.blocks[-2:](state))[:, 0]
            logits = -torch.cdist(features[16:], features[:16]).square() / 100
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(
                logits, torch.arange(16).repeat_interleave(2)
            ).backward()
            optimizer.step()
        return (time.perf_counter() - began) / episodes

    def ours() -> float:
        how: dict[str, Any] = {"ways": 16, "train_blocks": 2, "views": 1, "val_share": 0}
        out = WORK / "speed-model"
        api.train(GROCERY / "train/base", out, episodes=60, force=True, **how)
        log = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        first, last = log[-12], log[-1]
        show("training, with reading and filling the cache", seconds=last["seconds"] / 60)
        return (last["seconds"] - first["seconds"]) / (last["episode"] - first["episode"])

    compare("training, seconds an episode", theirs, ours)


def evaluation() -> None:
    from easyfsl.datasets import FeaturesDataset
    from easyfsl.methods import PrototypicalNetworks
    from easyfsl.samplers import TaskSampler
    from easyfsl.utils import evaluate

    features, labels = torch.randn(1620, 384), [i // 20 for i in range(1620)]
    data = FeaturesDataset(labels, features, list(map(str, range(81))))

    def theirs() -> float:
        began = time.perf_counter()
        with mock.patch.object(torch.utils.data.Sampler, "__init__", lambda *_, **__: None):
            sampler = TaskSampler(data, 5, 5, 15, 1000)  # It passes an argument that torch dropped.
        loader = torch.utils.data.DataLoader(
            data, batch_sampler=sampler, collate_fn=sampler.episodic_collate_fn
        )
        evaluate(PrototypicalNetworks(), loader, device="cpu", use_tqdm=False)
        return time.perf_counter() - began

    def ours() -> float:
        began = time.perf_counter()
        sampler = EpisodeSampler(list(map(str, labels)), 5, 5, 15)
        right_answers(ProtoNet(), features, draw_episodes(sampler, 1000))
        return time.perf_counter() - began

    compare("1,000 episodes, 5-way 5-shot 15-query", theirs, ours)


def memory() -> None:
    folder = linked("twenty", sorted(GROCERY.glob("*/novel/*/*.jpg")))
    shape = ["--ways", 20, "--shots", 5, "--queries", 15, "--episodes", 1]
    options = ["-o", "train_blocks=all", "-o", "val_share=0", "--out", WORK / "memory", "--force"]
    finished = run(*FEWVIT, "episode-train", folder, *shape, *options)
    show(
        "a 400-image episode, all of ViT-S", megabytes=finished.megabytes, seconds=finished.seconds
    )


if __name__ == "__main__":
    WEIGHTS.write_bytes(pack_tensors(create_backbone(Settings()).network.state_dict()))
    main(build, predict, large_photos, costs, adding, sizes, training, evaluation, memory)
