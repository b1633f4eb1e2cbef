"""Training and embedding speed on the GPU: python benchmarks/gpu.py

It needs no download or data. Weights and images are random, which changes no timing.
"""

import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

import fewvit
from common import show
from fewvit.networks.devices import choose_device
from fewvit.networks.pairing import pair

EPISODES = 200
CLASSES, EACH = 40, 50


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


def training(backbone: str, photos: Path) -> None:
    """Episodes are 20-way 1-shot 2-query. The first quarter, which warms up, is not counted."""
    variants: dict[str, dict[str, Any]] = {
        "last 4 blocks, mixed": {},
        "all blocks, fp32": {"train_blocks": "all", "amp": False},
        "all blocks, mixed": {"train_blocks": "all"},
        "all blocks, compiled": {"train_blocks": "all", "compile": True},
    }
    for name, how in variants.items():
        out = photos.with_name(name)
        fewvit.train(photos, out, backbone=backbone, episodes=EPISODES, val_share=0, **how)
        log = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        first, last = log[len(log) // 4], log[-1]
        rate = (last["episode"] - first["episode"]) / (last["seconds"] - first["seconds"])
        show(f"training, {name}", episodes_a_second=rate, seconds_in_all=last["seconds"])


def embedding(name: str, backbone: str, photos: Path) -> None:
    """From JPEG files of 640 x 480 to vectors, with an empty cache."""
    model, _ = pair(None, None, {"backbone": backbone}, "auto")
    model.embed(np.zeros((224, 224, 3), np.uint8))
    began = time.perf_counter()
    count = len(model.embed(photos))
    show(f"embedding, {name}", images_a_second=count / (time.perf_counter() - began))


def building(backbone: str, photos: Path) -> None:
    began = time.perf_counter()
    fewvit.Index.build(photos, photos.with_name("i.fv"), recipe="accurate", backbone=backbone)
    show("a first build with SigLIP and extra views", seconds=time.perf_counter() - began)


def main() -> None:
    if (device := choose_device()).type == "cpu":
        print("Skipped: there is no GPU.")
        return
    show("device", name=torch.cuda.get_device_name(device) if device.type == "cuda" else "mps")
    with tempfile.TemporaryDirectory() as os.environ["FEWVIT_CACHE"]:
        folder = Path(os.environ["FEWVIT_CACHE"])
        backbones, photos = save_backbones(folder), save_photos(folder / "photos")
        for name, backbone in backbones.items():
            embedding(name, backbone, photos)
        building(backbones["SigLIP B16"], photos)
        training(backbones["DINOv2-S"], photos)


if __name__ == "__main__":
    main()
