"""Inspecting parts: python benchmarks/parts.py [drawn real peer growth large]

`drawn` uses training photos alone, and settings are chosen by it. `peer` needs
`pip install anomalib`.
"""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageEnhance

import fewvit
from common import DATA, WORK, main, show
from faults import FAULTS, with_fault
from fewvit.calibration.metrics import auroc

FOLDS, FEW_FAULTY, TIMED = 5, 5, 30
TRAINING = {
    "solar": "solar/train/good/*",
    "coffee": "coffee/train/healthy/*",
    "cells": "scenes/cells/train/**/*.jpg",
    "hands": "hands/train/5/*",
}
REAL = {"solar": "good", "coffee": "healthy"}


def files(pattern: str) -> list[Path]:
    return sorted(DATA.glob(pattern))


def built(photos: Sequence[Any]) -> fewvit.Index:
    return fewvit.Index.build({"good": photos}, WORK / "parts.fv", force=True)


def split(name: str) -> tuple[list[Path], list[Path], list[Path]]:
    """Return the good training photos, and the good and the faulty test photos."""
    test = files(f"{name}/test/*/*")
    good = [file for file in test if file.parent.name == REAL[name]]
    return files(TRAINING[name]), good, [file for file in test if file not in good]


def judged(index: fewvit.Index, good: Sequence[Any], faulty: Sequence[Any]) -> dict[str, float]:
    figures = fewvit.evaluate(index, {"good": good}, unknown=list(faulty))
    return {key: figures[key] for key in ("auroc", "known_kept", "unknown_rejected")}


def drawn() -> None:
    """Each fifth of the good photos is held out, and judged as it is and with three faults."""
    faults = [*FAULTS.values()]
    for name, pattern in TRAINING.items():
        photos, good, faulty = files(pattern), list[fewvit.Prediction](), list[fewvit.Prediction]()
        for fold in range(FOLDS):
            index = built([file for n, file in enumerate(photos) if n % FOLDS != fold])
            good += index.predict_many(photos[fold::FOLDS])
            faulty += index.predict_many(
                with_fault(Image.open(photos[n]), faults[(n + 2 * k) % len(faults)], 100 * n + k)[0]
                for n in range(fold, len(photos), FOLDS)
                for k in range(3)
            )
        show(
            f"{name}, drawn faults",
            auroc=auroc(
                *(np.array([each.familiarity for each in side]) for side in (good, faulty))
            ),
            known_kept=np.mean([not each.unknown for each in good]),
            unknown_rejected=np.mean([each.unknown for each in faulty]),
        )


def real() -> None:
    """Then, ten times, five faulty photos calibrate it, and the other test photos are judged."""
    for name in REAL:
        enrolled, good, faulty = split(name)
        show(name, **judged(index := built(enrolled), good, faulty))
        runs = []
        for seed in range(10):
            order = [faulty[n] for n in np.random.default_rng(seed).permutation(len(faulty))]
            index.calibrate(unknown=order[:FEW_FAULTY])
            runs.append(judged(index, good, order[FEW_FAULTY:]))
        means = {key: np.mean([run[key] for run in runs]) for key in runs[0]}
        show(f"{name}, calibrated on {FEW_FAULTY} faulty photos", **means)


def patchcore(photos: Sequence[Path]) -> Callable[[Path], float]:
    """Return anomalib's familiarity of a file, with all its defaults.

    Its coreset is chosen in another process, where malloc is kept from holding on to gigabytes.
    """
    from anomalib.models import Patchcore

    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**20)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        module = Patchcore().eval()
        module.model.memory_bank = pool.submit(_memory_bank, photos).result()
    return lambda file: -float(_through(module, file).pred_score)


def _memory_bank(photos: Sequence[Path]) -> Any:
    from anomalib.models import Patchcore

    torch.manual_seed(0)
    (module := Patchcore()).model.train().feature_extractor.eval()
    for photo in photos:
        _through(module, photo)
    module.fit()
    return module.model.memory_bank


@torch.no_grad()
def _through(module: Any, file: Path) -> Any:
    from anomalib.data.utils import read_image

    return module.model(module.pre_processor.transform(read_image(file, as_tensor=True))[None])


def seconds(answer: Callable[[Any], Any], photos: Sequence[Any]) -> float:
    """Return the median time from one file to its answer."""
    times = []
    for photo in photos[:TIMED]:
        began = time.perf_counter()
        answer(photo)
        times.append(time.perf_counter() - began)
    return float(np.median(times))


def peer() -> None:
    for name in REAL:
        enrolled, good, faulty = split(name)
        index, theirs = built(enrolled), patchcore(enrolled)
        scores = ([*map(theirs, side)] for side in (good, faulty))
        rounds = [[seconds(each, good) for each in (theirs, index.predict)] for _ in range(3)]
        their_time, our_time = np.median(rounds, 0)
        show(f"{name}, PatchCore", auroc=auroc(*scores), seconds=their_time)
        show(f"{name}, fewvit", auroc=judged(index, good, faulty)["auroc"], seconds=our_time)


def varied(photos: Sequence[Path], count: int, seed: int) -> Iterator[Image.Image]:
    """Yield blends of two cells, each moved, turned and lit a little otherwise."""
    rng = np.random.default_rng(seed)

    def one() -> Image.Image:
        photo = Image.open(photos[int(rng.integers(len(photos)))]).convert("L")
        photo = photo.rotate(180 * rng.integers(2) + rng.normal(0, 1), Image.Resampling.BICUBIC)
        photo = photo.crop(tuple(rng.uniform(0, 8, 4) * (1, 1, -1, -1) + (0, 0, *photo.size)))
        return ImageEnhance.Brightness(photo.resize((300, 300))).enhance(rng.uniform(0.8, 1.1))

    return (Image.blend(one(), one(), rng.uniform(0, 0.3)) for _ in range(count))


def growth() -> None:
    cells = files(TRAINING["solar"])
    enrolled, later = [*varied(cells, 1000, 0)], [*varied(cells, 200, 1)]
    for count in (100, 1000):
        index = built(enrolled[:count])
        with closing(sqlite3.connect(index.path)) as connection:
            ((stored,),) = connection.execute("SELECT sum(length(data)) FROM patches")
        figures = {
            "seconds": seconds(index.predict, later),
            "searched_patches": index.info()["inspection"]["patches"],
            "stored_megabytes": stored / 1e6,
            "file_megabytes": index.path.stat().st_size / 1e6,
            "known_kept": fewvit.evaluate(index, {"good": later})["known_kept"],
        }
        adding = seconds(partial(index.add, "good"), later[:3])
        show(f"{count} good photos", **figures, seconds_to_add=adding)


def large() -> None:
    """Mosaics of cells, in which one cell has a scratch or a chip."""
    cells = files(TRAINING["solar"])

    def mosaic(columns: int, rows: int, seed: int, fault: str | None = None) -> Image.Image:
        tiles, whole = (
            [*varied(cells, columns * rows, seed)],
            Image.new("RGB", (300 * columns, 300 * rows)),
        )
        if fault:
            tiles[seed % len(tiles)] = with_fault(tiles[seed % len(tiles)], FAULTS[fault], seed)[0]
        for number, tile in enumerate(tiles):
            whole.paste(tile, (300 * (number % columns), 300 * (number // columns)))
        return whole

    for grid in ((14, 1), (8, 6)):
        index = built([mosaic(*grid, seed) for seed in range(10)])
        good = [mosaic(*grid, seed) for seed in range(10, 20)]
        faulty = [mosaic(*grid, seed, ("scratch", "chip")[seed % 2]) for seed in range(20, 30)]
        figures = judged(index, good, faulty) | {"seconds": seconds(index.predict, good[:3])}
        show("{} x {} pixels".format(*good[0].size), **figures)


if __name__ == "__main__":
    main(drawn, real, peer, growth, large)
