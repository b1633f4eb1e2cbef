"""Training and embedding speed on the GPU, on made-up images: python benchmarks/gpu.py"""

import os
import tempfile
import time
from typing import Any

import numpy as np

import fewvit
from common import show
from fewvit.system.devices import choose_device

EPISODES = 200


def main() -> None:
    if (device := choose_device()).type == "cpu":
        print("Skipped: there is no GPU.")
        return
    images = np.random.default_rng(0).integers(256, size=(40, 25, 224, 224, 3), dtype=np.uint8)
    data = {str(label): rows for label, rows in enumerate(images)}
    variants: dict[str, dict[str, Any]] = {
        "fp32": {"amp": False},
        "mixed": {},
        "compiled": {"compile": True},
    }
    for name, how in variants.items():
        model = fewvit.train(data, episodes=EPISODES, train_blocks="all", val_share=0, **how)
        show(f"training on {device}, {name}", episodes_a_second=EPISODES / model.summary["seconds"])
    with tempfile.TemporaryDirectory() as os.environ["FEWVIT_CACHE"]:
        began = time.perf_counter()
        count = len(model.embed(data.values()))
        show(f"embedding on {device}", images_a_second=count / (time.perf_counter() - began))


if __name__ == "__main__":
    main()
