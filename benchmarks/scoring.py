"""An answer's cost under a head's own `score`, by classes: python benchmarks/scoring.py"""

import sys
import time
from pathlib import Path
from statistics import median

import numpy as np

import fewvit
from common import WORK, run, show
from fewvit.encoders.ensemble import Embedded

HEADS = ("relation", "frn")
PHOTOS, ANSWERS = 5, 100


def build(path: Path, head: str, classes: int) -> int:
    """Enrol made-up embeddings, and return their width."""
    import synthetic

    rng, width = np.random.default_rng(0), synthetic.recogniser(head).ensemble.encoders[0].width
    centres = enumerate(rng.standard_normal((classes, width), np.float32) / 28)
    photos = (synthetic.photo(str(n), c, rng, 1 / 28) for n, c in centres for _ in range(PHOTOS))
    synthetic.write(path, photos, head=head)
    return width


def answer(path: Path, width: int) -> None:
    """It runs in a process of its own, which imports no torch."""
    snapshot, seconds = fewvit.Index(path, device="cpu")._live.snapshot(), []
    for vector in np.random.default_rng(1).standard_normal((ANSWERS, width), np.float32) / 20:
        began = time.perf_counter()
        snapshot.answers(
            [Embedded(None, vectors=vector[None], build=snapshot.manifest.build.id)], 5
        )
        seconds.append(time.perf_counter() - began)
    print(1000 * median(seconds))


def compare() -> None:
    for head in HEADS:
        for classes in (100, 1000):
            path, began = WORK / "scoring.fv", time.perf_counter()
            width, seconds = build(path, head, classes), time.perf_counter() - began
            finished = run(sys.executable, __file__, path, width)
            show(
                f"{head}, {classes} classes",
                ms=float(finished.output),
                megabytes=finished.megabytes,
                build_seconds=seconds,
                file_megabytes=path.stat().st_size / 2**20,
            )


if __name__ == "__main__":
    if sys.argv[1:]:
        answer(Path(sys.argv[1]), int(sys.argv[2]))
    else:
        compare()
