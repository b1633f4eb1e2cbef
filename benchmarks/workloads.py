"""One side of release.py, on whichever fewvit it imports: workloads.py WORK ARGUMENT..."""

import json
import sqlite3
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np

import fewvit
import synthetic
from common import GROCERY

REPEATS = 5


def centres(classes: int) -> np.ndarray:
    """Classes come in families of ten."""
    rng, shape = np.random.default_rng(0), (classes, synthetic.WIDTH)
    families = rng.standard_normal(shape, np.float32)[np.arange(classes) // 10]
    return families + 0.7 * rng.standard_normal(shape, np.float32)


def build(path: Path, classes: int, each: int, noise: float) -> dict[str, float]:
    rng = np.random.default_rng(1)
    photos = (
        synthetic.photo(str(number), centre, rng, noise)
        for number, centre in enumerate(centres(classes))
        for _ in range(each)
    )
    synthetic.write(path, photos, real=sorted(GROCERY.glob("train/*/*/01.jpg")))
    return {}


class TimedConnection(sqlite3.Connection):
    locked: list[float] = []  # Seconds, for each write.

    def execute(self, sql: str, *values: Any) -> sqlite3.Cursor:
        cursor = super().execute(sql, *values)
        if sql == "BEGIN IMMEDIATE":
            self._began = time.perf_counter()
        elif sql == "COMMIT":
            self.locked.append(time.perf_counter() - self._began)
        return cursor


def add(path: Path) -> dict[str, float]:
    """The photos are shifted at random, so that the cache has none of them."""
    from PIL import Image

    index, rng, cpu, wall = fewvit.Index(path, device="cpu"), np.random.default_rng(), [], []
    pixels = np.array(Image.open(next(GROCERY.rglob("*.jpg"))))
    with mock.patch("sqlite3.connect", partial(sqlite3.connect, factory=TimedConnection)):
        for number in range(1 + REPEATS):
            image = np.roll(pixels, rng.integers(200, size=2), axis=(0, 1))
            began = time.process_time(), time.perf_counter()
            assert index.add(str(number), image) == 1
            cpu.append(time.process_time() - began[0])
            wall.append(time.perf_counter() - began[1])
    return {  # The first add warms the process.
        "cpu_seconds": median(cpu[1:]),
        "seconds": median(wall[1:]),
        "longest_lock_seconds": max(TimedConnection.locked),
    }


def answers(path: Path, classes: int, noise: float, queries: int) -> dict[str, float]:
    rng, answer, seconds = np.random.default_rng(2), synthetic.answerer(path), []
    truths, all_centres = rng.integers(classes, size=queries), centres(classes)
    vectors = [synthetic.photo("", all_centres[truth], rng, noise).vector for truth in truths]
    for _ in range(1 + REPEATS):
        began = time.perf_counter()
        found = answer(vectors)
        seconds.append(time.perf_counter() - began)
        assert [prediction.label for prediction in found] == list(map(str, truths))
    return {"first_ms": 1000 * seconds[0] / queries, "ms": 1000 * median(seconds[1:]) / queries}


if __name__ == "__main__":
    works: dict[str, Any] = {"build": build, "add": add, "answers": answers}
    print(json.dumps(works[sys.argv[1]](Path(sys.argv[2]), *map(json.loads, sys.argv[3:]))))
