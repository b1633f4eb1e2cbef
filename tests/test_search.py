"""Finding the best classes, exactly and through compressed codes."""

import multiprocessing
import sys

import numpy as np
import pytest

import fewvit
from fewvit.heads.ranking import Match
from fewvit.index import fitting, matcher
from fewvit.index.build import prepare, write_index
from fewvit.index.search import Compressed, nearest
from fewvit.index.view import View
from fewvit.runtime.embedding import Embedded
from fewvit.system.outputs import Output
from helpers import TINY, picture


@pytest.mark.parametrize("head", ["whitened", "protonet", "matching"])
def test_a_large_index_is_compressed_and_edited_in_place(head, tmp_path, monkeypatch):
    data = {f"c{c}": [picture(f"c{c}", n, noise=4) for n in range(2)] for c in range(250)}
    queries = [picture(f"c{c}", 9, noise=4) for c in range(40)]
    exact = fewvit.Index.build(data, tmp_path / "exact.fv", head=head, **TINY)
    monkeypatch.setattr(fitting, "LARGE", 200)
    monkeypatch.setattr("fewvit.index.search.SHARD", 150)
    index = fewvit.Index.build(data, tmp_path / "large.fv", head=head, **TINY)
    assert index.info()["approximate"] and not exact.info()["approximate"]
    assert [a.label for a in index.predict_many(queries)] == [
        a.label for a in exact.predict_many(queries)
    ]
    calibration = index.info()["calibration"]
    index.remove("c0")
    # As many as c1 will have, since matching sums over a class's images.
    index.add("new", [picture("new", n, noise=1) for n in range(12)])
    index.add("c1", [picture("c1", n, noise=1) for n in range(10, 20)])
    assert (
        "c0" not in dict(index.predict(queries[0], top=999).top)
        and len(index.predict(queries[0], top=999).top) == 250
    )
    assert (
        index.predict(picture("new", noise=0)).label == "new"
        and index.predict(picture("c1", noise=0)).label == "c1"
    )
    assert (index.info()["edits_since_refit"], index.info()["calibration"]) == (3, calibration)
    index.refit()
    assert index.info()["edits_since_refit"] == 0 and index.info()["calibration"] != calibration
    assert index.predict(picture("new", noise=0)).label == "new"


def test_the_best_classes_are_those_of_a_full_sort():
    rng = np.random.default_rng(0)
    for classes, count in [(1, 1), (3, 9), *rng.integers(1, (3000, 40), size=(200, 2)).tolist()]:
        logits = rng.integers(500, size=classes).astype("float32")  # With ties.
        best = Match(np.arange(classes), (), logits, 1.0).best(count)
        assert best.tolist() == sorted(range(classes), key=lambda i: -logits[i])[:count]


def test_the_numpy_search_equals_faiss(monkeypatch):
    vectors = np.random.default_rng(0).normal(size=(50, 8)).astype("float32")
    expected = nearest(vectors[0], vectors, 99).tolist()
    monkeypatch.setattr(sys, "platform", "darwin")
    assert nearest(vectors[0], vectors, 99).tolist() == expected and len(expected) == 50


def test_look_alikes_that_the_codes_cannot_tell_apart_get_more_candidates(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    families = rng.standard_normal((20, 128), np.float32).repeat(600, axis=0)
    classes = families + 0.1 * rng.standard_normal(families.shape, np.float32)
    queries = classes[::120] + 0.1 * rng.standard_normal((100, 128), np.float32)
    truths = [str(np.square(classes - query).sum(1).argmin()) for query in queries]
    monkeypatch.setattr(fitting, "LARGE", 1000)
    images = (Embedded(None, f"{i:064x}", vector, label=str(i)) for i, vector in enumerate(classes))
    prepared = prepare([], None, "protonet", "fp32", "cpu", TINY | {"width": 128})
    write_index(Output(tmp_path / "i.fv", False, bool), images, prepared, thumbnails=False)
    view = View(tmp_path / "i.fv", "cpu")

    def recall():
        answers = [view.judge(Embedded(None, vector=query), 1)[0].label for query in queries]
        return np.mean(np.array(answers) == truths)

    assert recall() >= 0.98
    monkeypatch.setattr(matcher, "MOST_CANDIDATES", matcher.CANDIDATES)
    assert recall() < 0.8


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_forked_process_can_search_its_parents_codes():
    vectors = np.random.default_rng(0).standard_normal((500, 16), np.float32)
    codes = Compressed.build(vectors)
    found = codes.search(vectors[7], 5)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(codes.search(vectors[7], 5) != found), daemon=True
    )
    child.start()
    child.join(60)
    assert 7 in found and child.exitcode == 0
