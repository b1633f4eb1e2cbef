"""Embedding, training and search on the GPU, beside plain timm: python benchmarks/gpu.py

timm runs in bf16 with torch.compile. Weights and images are random, which changes no timing and
needs no download. Without a GPU it does a little of each on the CPU, which only shows that it runs.
"""

import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from torchvision.datasets import ImageFolder

import baseline
import fewvit
import synthetic
from common import show
from fewvit.networks.devices import choose_device, half_precision
from fewvit.threads import cores

DEVICE = choose_device()
ON_GPU = DEVICE.type != "cpu"
ROUNDS, SEARCHED, QUERIES = 3, 20_000, 200
CLASSES, EACH, BATCH = (40, 48, 128) if ON_GPU else (4, 8, 8)
EPISODES, WAYS = (200, 20) if ON_GPU else (12, 3)
IN_TIMM = {"DINOv2-S": "vit_small_patch14_dinov2", "SigLIP B16": "vit_base_patch16_siglip_224"}


def save_backbones(folder: Path) -> dict[str, str]:
    small = transformers.Dinov2Config(patch_size=14, hidden_size=384, num_attention_heads=6)
    networks = {
        "DINOv2-S": transformers.Dinov2Model(small),
        "SigLIP B16": transformers.SiglipVisionModel(transformers.SiglipVisionConfig()),
    }
    for name, network in networks.items():
        network.save_pretrained(folder / name)
    return {name: str(folder / name) for name in networks}


def save_photos(folder: Path) -> Path:
    rng = np.random.default_rng(0)
    for label in map(str, range(CLASSES)):
        (folder / label).mkdir(parents=True)
        for number in range(EACH):
            blots = Image.fromarray(rng.integers(256, size=(24, 32, 3), dtype=np.uint8))
            blots.resize((640, 480)).save(folder / label / f"{number}.jpg")
    return folder


def plain_timm(name: str) -> Any:
    return torch.compile(timm.create_model(IN_TIMM[name], img_size=224, num_classes=0).to(DEVICE))


def in_16_bits() -> torch.autocast:
    return torch.autocast(DEVICE.type, half_precision(DEVICE) or torch.bfloat16)


def compare(work: str, count: int, theirs: Callable[[], Any], ours: Callable[[], Any]) -> None:
    """Each side does `count` things, and waits for its result. The first round only warms up."""

    def rate(side: Callable[[], Any]) -> float:
        began = time.perf_counter()
        side()
        return count / (time.perf_counter() - began)

    _, *pairs = ((rate(theirs), rate(ours)) for _ in range(1 + ROUNDS))
    plain, own = map(median, zip(*pairs, strict=True))
    show(work, plain=plain, fewvit=own, times_as_fast=median(b / a for a, b in pairs))


def embedding(name: str, backbone: str, photos: Path) -> None:
    """From JPEG files of 640 x 480. timm stops at the vectors, and fewvit goes on to answers."""
    how: dict[str, Any] = {"backbone": backbone, "precision": "int8", "shots": 1, "force": True}
    built = fewvit.Index.build(photos, photos.with_name("i.fv"), **how)
    index, network = fewvit.Index(built.path, device=str(DEVICE)), plain_timm(name).eval()
    data = ImageFolder(photos, baseline.TRANSFORM)
    loader = torch.utils.data.DataLoader(
        data, BATCH, num_workers=cores(), pin_memory=DEVICE.type == "cuda", persistent_workers=True
    )

    @torch.no_grad()
    def theirs() -> torch.Tensor:
        with in_16_bits():
            vectors = [network(images.to(DEVICE, non_blocking=True)) for images, _ in loader]
        return torch.cat(vectors).cpu()

    work = f"embedding with {name}, images a second"
    compare(work, len(data), theirs, lambda: list(index.predict_many(photos)))


def plain_training() -> float:
    """Return the steps a second of a ProtoNet loss, on images that are already on the device."""
    network, images = plain_timm("DINOv2-S"), torch.randn(3 * WAYS, 3, 224, 224, device=DEVICE)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-5, fused=True)
    classes = torch.arange(WAYS, device=DEVICE).repeat(2)
    for count in (EPISODES // 4, EPISODES):
        began = time.perf_counter()
        for _ in range(count):
            with in_16_bits():
                vectors = network(images).float()
            logits = -torch.cdist(vectors[WAYS:], vectors[:WAYS])
            optimizer.zero_grad()
            (loss := torch.nn.functional.cross_entropy(logits, classes)).backward()
            optimizer.step()
        loss.item()
    return EPISODES / (time.perf_counter() - began)


def training(backbone: str, photos: Path) -> None:
    """Episodes are 1-shot 2-query. fewvit also reads and varies its photos, after a warm-up."""
    variants: dict[str, dict[str, Any]] = {
        "last 4 blocks, mixed": {},
        "all blocks, fp32": {"train_blocks": "all", "amp": False},
        "all blocks, mixed": {"train_blocks": "all"},
        "all blocks, compiled": {"train_blocks": "all", "compile": True},
    }
    show("training all of plain timm", episodes_a_second=(plain := plain_training()))
    for name, how in variants.items():
        out = photos.with_name(name)
        fewvit.train(
            photos, out, backbone=backbone, episodes=EPISODES, ways=WAYS, val_share=0, **how
        )
        log = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        first, last = log[len(log) // 4], log[-1]
        rate = (last["episode"] - first["episode"]) / (last["seconds"] - first["seconds"])
        show(f"training, {name}", episodes_a_second=rate, times_as_fast=rate / plain)


def search(path: Path) -> None:
    """One query at a time. fewvit's whole answer, always on the CPU, against a bare top five."""
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((SEARCHED, synthetic.WIDTH), np.float32)
    synthetic.write(path, (synthetic.photo(str(n), c, rng) for n, c in enumerate(centres)))
    answer, prototypes = synthetic.answerer(path), torch.from_numpy(centres).to(DEVICE)

    def top_five(query: np.ndarray) -> list[int]:
        return (prototypes @ torch.from_numpy(query).to(DEVICE)).topk(5).indices.tolist()

    compare(
        f"searching {SEARCHED:,} classes, queries a second",
        QUERIES,
        lambda: list(map(top_five, centres[:QUERIES])),
        lambda: list(map(answer, centres[:QUERIES, None])),
    )


def main() -> None:
    is_cuda = DEVICE.type == "cuda"
    show("device", name=torch.cuda.get_device_name(DEVICE) if is_cuda else DEVICE.type)
    with tempfile.TemporaryDirectory() as os.environ["FEWVIT_CACHE"]:
        folder = Path(os.environ["FEWVIT_CACHE"])
        backbones, photos = save_backbones(folder), save_photos(folder / "photos")
        for name, backbone in backbones.items():
            embedding(name, backbone, photos)
        training(backbones["DINOv2-S"], photos)
        search(folder / "search.fv")


if __name__ == "__main__":
    main()
