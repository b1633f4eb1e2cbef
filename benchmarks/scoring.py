"""An answer's cost under a head's own `score`, by classes: python benchmarks/scoring.py"""

import sys
import time
from pathlib import Path
from statistics import median

import numpy as np

import fewvit
from common import WORK, run, show
from fewvit.encoders.embedding import Embedded

HEADS = ("relation", "frn")
PHOTOS, ANSWERS = 5, 100


def build(path: Path, head: str, classes: int) -> int:
    """Enrol made-up embeddings, and return their width."""
    import synthetic
    from fewvit.building.build import write_index
    from fewvit.building.recipe import Choices
    from fewvit.building.recogniser import prepare
    from fewvit.networks.pairing import embedding_shape
    from fewvit.outputs import Output

    prepared = prepare([], None, Choices(head, dict(synthetic.SMALL_MODEL)), "fp32", "cpu")
    rng, width = np.random.default_rng(0), embedding_shape(prepared.model).width
    centres = rng.standard_normal((classes, 1, width), np.float32)
    vectors = (centres + rng.standard_normal((classes, PHOTOS, width), np.float32)) / 28
    photos = (
        Embedded(None, rng.bytes(32).hex(), vector, label=str(number))
        for number, own in enumerate(vectors)
        for vector in own
    )
    path.unlink(missing_ok=True)
    write_index(Output(path, False, bool), photos, prepared, thumbnails=False)
    return width


def answer(path: Path, width: int) -> None:
    """It runs in a process of its own, which imports no torch."""
    snapshot, seconds = fewvit.Index(path, device="cpu")._live.snapshot(), []
    for vector in np.random.default_rng(1).standard_normal((ANSWERS, width), np.float32) / 20:
        began = time.perf_counter()
        snapshot.answers([Embedded(None, vector=vector, build=snapshot.manifest.build.id)], 5)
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
