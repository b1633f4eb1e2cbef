"""Finding the best classes, exactly and through compressed codes."""

import multiprocessing
import sys

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import fewvit
from fewvit.answering import search
from fewvit.answering.codes import Codes
from fewvit.answering.fine_codes import FineCodes
from fewvit.answering.nearest import Points, closest_among
from fewvit.gallery import fitting
from fewvit.heads.ranking import Ranking
from fewvit.store.reader import Reader
from helpers import TINY, picture
from vectors import answers, index_of


@pytest.mark.parametrize("head", ["whitened", "protonet", "matching"])
def test_a_large_index_is_compressed_and_edited_in_place(head, tmp_path, monkeypatch):
    data = {f"c{c}": [picture(f"c{c}", n, noise=4) for n in range(2)] for c in range(250)}
    queries = [picture(f"c{c}", 9, noise=4) for c in range(40)]
    exact = fewvit.Index.build(data, tmp_path / "exact.fv", head=head, **TINY)
    monkeypatch.setattr(fitting, "LARGE", 200)
    monkeypatch.setattr("fewvit.answering.codes.SHARD", 150)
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
        logits = rng.integers(500, size=(3, classes)).astype("float32")  # With ties.
        best = Ranking(slice(3), np.arange(classes), logits, 1.0).best(count)
        assert np.array_equal(best, np.argsort(-logits, kind="stable")[:, :count])


@pytest.mark.parametrize("seed", range(20))
def test_the_nearest_photo_is_that_of_a_full_search(seed):
    rng = np.random.default_rng(seed)
    far, spread = rng.choice([0, 100]), rng.choice([0.01, 0.4, 5])  # Far out, products round badly.

    def around(centre, count):
        return (centre + spread * rng.standard_normal((count, 8))).astype("float32")

    centres = far + rng.standard_normal((12, 8))
    clouds = [around(centre, rng.integers(1, 30)) for centre in centres]
    queries = around(rng.choice(centres, 50), 50)
    choices = np.array([rng.permutation(12)[:5] for _ in queries])
    found = closest_among(list(map(Points, clouds)), choices, queries)
    for query, allowed, (number, row) in zip(queries, choices, found, strict=True):
        gaps = {n: cdist([query], clouds[n])[0] for n in allowed}
        assert gaps[number][row] == min(map(min, gaps.values()))


def test_look_alikes_that_the_codes_cannot_tell_apart_get_more_candidates(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    families = rng.standard_normal((20, 128), np.float32).repeat(600, axis=0)
    classes = families + 0.1 * rng.standard_normal(families.shape, np.float32)
    queries = classes[::120] + 0.1 * rng.standard_normal((100, 128), np.float32)
    truths = [str(np.square(classes - query).sum(1).argmin()) for query in queries]
    monkeypatch.setattr(fitting, "LARGE", 1000)
    index = index_of(tmp_path / "i.fv", classes, range(len(classes)), "protonet")

    def recall():
        return np.mean(np.array([answer.label for answer in answers(index, queries)]) == truths)

    assert recall() >= 0.98
    monkeypatch.setattr(search, "MOST_CANDIDATES", search.CANDIDATES)
    assert recall() < 0.8


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("width", [1, 63, 64])
def test_fine_codes_estimate_distances_without_bias(metric, width):
    rng = np.random.default_rng(width)
    points = 5 + rng.standard_normal((2001, width), np.float32)
    codes = FineCodes.from_bytes(
        FineCodes.build(fewvit.Memory(points[1:], metric=metric)).to_bytes()
    )
    points /= np.linalg.norm(points, axis=1, keepdims=True) if metric == "cosine" else 1
    rows, found = codes.estimate(points[0], rng.permutation(2000)[:1500])
    exact = cdist(points[:1], points[1:][rows], "sqeuclidean")[0]
    assert len(set(rows)) == 1500 and np.array_equal(found, np.sort(found))
    assert (found - exact).std() <= 0.15 * exact.std() + 1e-6
    assert abs((found - exact).mean()) <= 0.02 * exact.std() + 1e-6


@pytest.mark.parametrize("head", ["protonet", "whitened"])
def test_a_stranger_gets_the_exact_answer_from_few_rows(head, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    classes, strangers = np.split(0.1 * rng.standard_normal((3020, 128), np.float32), [3000])
    expected = answers(index_of(tmp_path / "exact.fv", classes, range(3000), head), strangers)
    monkeypatch.setattr(fitting, "LARGE", 1000)
    index, read = index_of(tmp_path / "i.fv", classes, range(3000), head), []
    real = Reader.references_numbered
    monkeypatch.setattr(Reader, "references_numbered", lambda r, n: read.extend(n) or real(r, n))
    pairs = list(zip(answers(index, strangers), expected, strict=True))
    assert all((a.label, a.unknown) == (b.label, b.unknown) for a, b in pairs)
    assert np.median([abs(a.confidence / b.confidence - 1) for a, b in pairs]) < 0.01
    assert 100 < len(read) / len(strangers) <= 200


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_forked_process_can_search_its_parents_codes():
    vectors = np.random.default_rng(0).standard_normal((500, 16), np.float32)
    codes = Codes.build(fewvit.Memory(vectors))
    found = codes.search(vectors[7], 5).by_row()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(codes.search(vectors[7], 5).by_row() != found), daemon=True
    )
    child.start()
    child.join(60)
    assert 7 in found and child.exitcode == 0
