"""Indexes of synthetic classes: python benchmarks/scale.py [CLASSES [FAMILY SPREAD]]

Classes cluster in families, SPREAD times as far apart as the families are. Each has one image, and
one class in fifty has three.
"""

import json
import resource
import sys
import time
from collections.abc import Iterator
from statistics import median

import numpy as np

from common import WORK, run, show

CASES = [(10_000,), (49_000,), (50_000,), (100_000,), (1_000_000,), (1_000_000, 10_000, 0.4)]
WIDTH, QUERIES, NOISE = 384, 300, 0.5


def measure(classes: int, members: int = 100, spread: float = 0.7) -> None:
    import faiss

    from fewvit.heads.memory import project
    from fewvit.heads.ranking import searchable
    from fewvit.index import edits, records
    from fewvit.index.build import prepare, write_index
    from fewvit.index.store import from_blobs, reading
    from fewvit.index.view import View
    from fewvit.runtime.embedding import Embedded
    from fewvit.system.outputs import Output

    rng, path = np.random.default_rng(0), WORK / "scale.fv"

    families = classes // members

    def centres(family: int) -> np.ndarray:
        draws = np.random.default_rng(family).standard_normal((1 + members, WIDTH), np.float32)
        return draws[0] + spread * draws[1:]

    def photo(label: str, centre: np.ndarray) -> Embedded:
        vector = centre + NOISE * rng.standard_normal(WIDTH, np.float32)
        return Embedded(None, rng.bytes(32).hex(), vector, label=label)

    def photos() -> Iterator[Embedded]:
        for family in range(families):
            for number, centre in enumerate(centres(family)):
                yield from (
                    photo(f"{family}/{number}", centre) for _ in range(1 if number % 50 else 3)
                )

    # The model only makes the file whole: the vectors stand in for its embeddings.
    prepared = prepare(
        [], None, None, "fp32", "cpu", {"backbone": "scratch-vit", "width": WIDTH, "depth": 1}
    )
    path.unlink(missing_ok=True)
    began = time.perf_counter()
    write_index(Output(path, False, bool), photos(), prepared, thumbnails=False)
    figures = {"build_seconds": time.perf_counter() - began}
    figures["build_megabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    with reading(path) as store:
        memory = records.read_template(store)
        flat = faiss.IndexFlatIP(WIDTH)
        rows = store.run("SELECT vector FROM refs ORDER BY id")
        while block := rows.fetchmany(10_000):
            flat.add(searchable(memory, from_blobs((row[0] for row in block), WIDTH)))
        names = [
            row[0]
            for row in store.run(
                "SELECT label FROM refs JOIN classes ON classes.id = class ORDER BY refs.id"
            )
        ]
    queries = [
        photo("", rng.choice(centres(family))) for family in rng.integers(families, size=QUERIES)
    ]
    strangers = [photo("", centres(families + number)[0]) for number in range(QUERIES // 10)]
    projected = searchable(memory, project(memory, np.stack([query.vector for query in queries])))
    exact = flat.search(projected, 1)[1][:, 0]
    view, ours, theirs, agree = View(path, "cpu"), [], [], 0
    for number, query in enumerate(queries):
        if number % 10 == 0:
            began = time.perf_counter()
            flat.search(projected[number : number + 1], 1)
            theirs.append(time.perf_counter() - began)
        began = time.perf_counter()
        agree += view.judge(query, 5)[0].label == names[exact[number]]
        ours.append(time.perf_counter() - began)
    doubts = []
    for stranger in strangers:
        began = time.perf_counter()
        view.judge(stranger, 5)
        doubts.append(time.perf_counter() - began)
    figures |= {
        "open_seconds": ours[0],
        "query_ms": 1000 * median(ours),
        "stranger_ms": 1000 * median(doubts),
        "flat_ms": 1000 * median(theirs),
    }
    began = time.perf_counter()
    edits.add(view, [new := photo("new", centres(classes)[0])])
    figures["add_seconds"] = time.perf_counter() - began
    assert view.judge(new, 1)[0].label == "new"
    show(
        f"{classes:,} classes in families of {members:,}",
        approximate=view.get("search")["approximate"],
        recall=agree / QUERIES,
        **figures,
    )
    path.unlink()


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(*map(json.loads, sys.argv[1:]))
    else:  # A process each, so that peak memory is each case's own.
        for case in CASES:
            print(run(sys.executable, __file__, *case).output, end="", flush=True)
