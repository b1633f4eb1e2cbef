"""Indexes of synthetic classes: python benchmarks/scale.py [CLASSES [FAMILY SPREAD]]

Classes cluster in families, SPREAD times as far apart as the families are. Each has one image, and
one class in fifty has three.
"""

import json
import resource
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

import numpy as np

from common import WORK, run, show

CASES = [(10_000,), (49_000,), (50_000,), (100_000,), (1_000_000,), (1_000_000, 10_000, 0.4)]
QUERIES = 300


def measure(classes: int, members: int = 100, spread: float = 0.7) -> None:
    import faiss

    import synthetic
    from fewvit.encoders.ensemble import Embedded
    from fewvit.gallery import edits
    from fewvit.heads.ranking import locate, searchable
    from fewvit.store.connection import reading
    from fewvit.store.memories import read_gallery
    from synthetic import WIDTH

    rng, path = np.random.default_rng(0), WORK / "scale.fv"

    families = classes // members

    def centres(family: int) -> np.ndarray:
        draws = np.random.default_rng(family).standard_normal((1 + members, WIDTH), np.float32)
        return draws[0] + spread * draws[1:]

    def photo(label: str, centre: np.ndarray) -> Embedded:
        return synthetic.photo(label, centre, rng)

    def photos() -> Iterator[Embedded]:
        for family in range(families):
            for number, centre in enumerate(centres(family)):
                yield from (
                    photo(f"{family}/{number}", centre) for _ in range(1 if number % 50 else 3)
                )

    began = time.perf_counter()
    synthetic.write(path, photos())
    figures = {"build_seconds": time.perf_counter() - began}
    figures["build_megabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    with reading(path) as reader:
        (gallery, rows), manifest = read_gallery(reader), reader.manifest
    memory, flat = gallery.memory, faiss.IndexFlatIP(WIDTH)
    flat.add(searchable(memory, memory.references))
    queries = [
        photo("", rng.choice(centres(family))) for family in rng.integers(families, size=QUERIES)
    ]
    strangers = [photo("", centres(families + number)[0]) for number in range(QUERIES // 3)]
    projected = locate(memory, np.vstack([query.vectors for query in queries]))
    exact = flat.search(projected, 1)[1][:, 0]
    answer, ours, theirs, agree = synthetic.answerer(path), [], [], 0
    for number, query in enumerate(queries):
        if number % 10 == 0:
            began = time.perf_counter()
            flat.search(projected[number : number + 1], 1)
            theirs.append(time.perf_counter() - began)
        began = time.perf_counter()
        agree += answer(query.vectors).label == rows[gallery.ids[exact[number]]].label
        ours.append(time.perf_counter() - began)
    doubts, strangers_agree = [], 0
    closest = flat.search(locate(memory, np.vstack([each.vectors for each in strangers])), 1)[1]
    for stranger, (row,) in zip(strangers, closest, strict=True):
        began = time.perf_counter()
        strangers_agree += answer(stranger.vectors).label == rows[gallery.ids[row]].label
        doubts.append(time.perf_counter() - began)
    figures |= {
        "open_seconds": ours[0],
        "query_ms": 1000 * median(ours),
        "stranger_ms": 1000 * median(doubts),
        "slowest_answer_ms": 1000 * max(*ours[1:], *doubts),
        "flat_ms": 1000 * median(theirs),
    }
    new = replace(photo("new", centres(classes)[0]), build=manifest.build.id)
    began = time.perf_counter()
    edits.add(path, [new])
    figures["add_seconds"] = time.perf_counter() - began
    assert answer(new.vectors).label == "new"
    show(
        f"{classes:,} classes in families of {members:,}",
        approximate=manifest.rule is not None,
        recall=agree / QUERIES,
        stranger_recall=strangers_agree / len(strangers),
        **figures,
    )
    path.unlink()


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(*map(json.loads, sys.argv[1:]))
    else:  # A process each, so that peak memory is each case's own.
        for case in CASES:
            print(run(sys.executable, __file__, *case).output, end="", flush=True)
