"""This checkout against the first release, in turns: python benchmarks/release.py [PART...]

Figures are medians over ROUNDS pairs of runs (3 unless the variable is set).
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from common import GROCERY, WORK, Finished, main, run, show

RELEASE = "6434d35"
ROUNDS = int(os.environ.get("ROUNDS", 3))
HERE = Path(__file__).absolute().parent
NOISE, OVERLAPPING_NOISE = 0.5, 1.5  # Of a photo. The classes of a family differ by 0.7.
Figures = dict[str, float]


@dataclass(frozen=True)
class Side:
    name: str
    root: Path

    def python(self, *arguments: object) -> Finished:
        folders = (self.root, self.root / "plugins", self.root / "episodes")
        path = os.pathsep.join(map(str, folders))
        return run(sys.executable, "-P", *arguments, PYTHONPATH=f"{path}{os.pathsep}{HERE}")

    def work(self, *arguments: object) -> Figures:
        return json.loads(self.python(HERE / "workloads.py", *arguments).output)

    def index(self, classes: int, each: int, noise: float = NOISE) -> Path:
        path = INDEXES / f"{self.name}-{classes}x{each}-{noise}.fv"
        if not path.exists():
            self.work("build", path, classes, each, noise)
        return path


OLD, NEW = Side("release", WORK / RELEASE), Side("now", HERE.parent)
INDEXES = WORK / "release-indexes"


def compare(work: str, measure: Callable[[Side], Figures], rounds: int = ROUNDS) -> None:
    pairs = [(measure(OLD), measure(NEW)) for _ in range(rounds)]
    for key in pairs[0][0]:
        show(
            f"{work}: {key}",
            release=median(old[key] for old, _ in pairs),
            now=median(new[key] for _, new in pairs),
            ratio=median(old[key] / new[key] for old, new in pairs),
        )


def add() -> None:
    def measure(side: Side) -> Figures:
        return side.work("add", shutil.copy(side.index(200, 10), INDEXES / "edited.fv"))

    compare("add one photo to 2,000 in 200 classes", measure)


def batch() -> None:
    compare(
        "1,000 answers among 1,000 classes of 5 photos, each",
        lambda side: side.work("answers", side.index(1000, 5), 1000, NOISE, 1000),
    )


def large_classes() -> None:
    def measure(side: Side, noise: float) -> Figures:
        queries = 20 if side is OLD else 1000  # Its time for each does not depend on how many.
        few, many = (
            side.work("answers", side.index(4, each, noise), 4, noise, queries)["ms"]
            for each in (500, 5000)
        )
        return {"500 photos, ms": few, "5,000 photos, ms": many, "times slower": many / few}

    compare("an answer among 4 classes", partial(measure, noise=NOISE))
    compare("an answer among 4 classes that overlap", partial(measure, noise=OVERLAPPING_NOISE))


def predict() -> None:
    photo = next(GROCERY.rglob("*.jpg"))

    def time_on(work: str, index: Callable[[Side], Path]) -> None:
        def measure(side: Side) -> Figures:
            return {"seconds": side.python("-m", "fewvit", "predict", index(side), photo).seconds}

        compare(f"one predict from process start, {work}", measure, 13 * ROUNDS)

    time_on("2,000 photos", lambda side: side.index(200, 10))
    time_on("2,000 photos in format 1", lambda _: OLD.index(200, 10))
    time_on("20,000 photos", lambda side: side.index(2000, 10))
    time_on("20,000 photos in format 1", lambda _: OLD.index(2000, 10))


if __name__ == "__main__":
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=HERE.parent)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(OLD.root, filter="data")
    shutil.rmtree(INDEXES, ignore_errors=True)
    INDEXES.mkdir()
    main(add, batch, large_classes, predict)
