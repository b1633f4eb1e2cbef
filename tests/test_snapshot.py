"""One revision's answers, whatever happens to the file meanwhile."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import softmax

import fewvit
from fewvit.answering import live
from fewvit.gallery import fitting
from helpers import TINY, picture
from vectors import answers, index_of

STREAM = [picture(label, 50 + n) for n in range(40) for label in "abcdef"]


def clusters(classes, each):
    """Return vectors, their classes and queries."""
    rng = np.random.default_rng(0)
    centres, labels = rng.standard_normal((classes, 32)), np.arange(classes).repeat(each)

    def around(chosen):
        return (centres[chosen] + 0.7 * rng.standard_normal((len(chosen), 32))).astype("float32")

    return around(labels), labels, around(rng.integers(classes, size=100))


@pytest.mark.parametrize(("classes", "each"), [(4, 400), (60, 3)])
def test_a_batch_is_answered_as_the_formulas_say(classes, each, tmp_path):
    vectors, labels, queries = clusters(classes, each)
    index = index_of(tmp_path / "i.fv", vectors, labels, "protonet")
    calibration, memory = index.info()["calibration"], index._live.snapshot().search.memory
    means = vectors.reshape(classes, each, -1).mean(1)
    similarities = -cdist(queries, means, "sqeuclidean")
    for query, row, answer in zip(queries, similarities, answers(index, queries), strict=True):
        order = np.argsort(-row)
        probabilities = softmax(memory.scale * row / calibration["temperature"])
        assert dict(answer.top) == pytest.approx(
            {str(c): probabilities[c] for c in order[:5]}, abs=1e-4
        )
        contrast = row[order[0]] - row[order[1:6]].mean() / 2
        assert answer.unknown == (contrast < calibration["threshold"])
        gaps = np.where(np.isin(labels, order[:5]), cdist([query], vectors)[0], np.inf)
        assert answer.nearest == str(gaps.argmin())


@pytest.mark.parametrize("head", ["whitened", "matching"])
@pytest.mark.parametrize(("classes", "each", "large"), [(2, 300, 9999), (70, 3, 9999), (70, 3, 9)])
def test_no_bit_of_an_answer_depends_on_its_batch_or_thread(
    head, classes, each, large, tmp_path, monkeypatch
):
    monkeypatch.setattr(fitting, "LARGE", large)
    vectors, labels, queries = clusters(classes, each)
    index = index_of(tmp_path / "i.fv", vectors, labels, head)
    snapshot = fewvit.Index(index.path)._live.snapshot(read_ahead=False)
    with ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(lambda query: answers(index, [query], snapshot)[0], queries))
    assert alone == answers(index, queries) == answers(index, queries[::-1])[::-1]


def test_a_snapshot_outlives_its_file(tmp_path):
    vectors, labels, queries = clusters(10, 3)
    index = index_of(tmp_path / "i.fv", vectors, labels)
    expected, snapshot = answers(index, queries), fewvit.Index(index.path)._live.snapshot()
    index.remove("0")
    index.path.unlink()
    assert answers(index, queries, snapshot) == expected


def test_answers_go_on_while_a_writer_commits(index):
    expected = list(index.predict_many(STREAM[:6]))
    with closing(sqlite3.connect(index.path)) as writer:
        writer.execute("BEGIN EXCLUSIVE")
        assert list(index.predict_many(STREAM[:6])) == expected


@pytest.mark.parametrize("other", [{"seed": 1}, {"fit": "crop"}, {"precision": "int8"}])
def test_a_stream_finishes_on_its_own_build(other, index, strangers):
    expected, stream = list(index.predict_many(STREAM)), index.predict_many(iter(STREAM))
    first = list(islice(stream, 3))
    how = {"model": fewvit.train(strangers, episodes=1, **TINY | other)} if "seed" in other else {}
    fewvit.Index.build(strangers, index.path, force=True, **(how or TINY | other))
    assert index.predict(picture("x")).label == "x"
    assert first + list(stream) == expected


def test_a_stream_that_needs_the_file_stops_when_that_is_rebuilt(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "LARGE", 1)
    monkeypatch.setattr("fewvit.store.reader.MOST_PHOTOS", 1)
    index = fewvit.Index.build(photos, tmp_path / "i.fv", **TINY)
    stream = index.predict_many(iter(STREAM))
    next(stream)
    fewvit.Index.build(photos, index.path, force=True, fit="crop", **TINY)
    with pytest.raises(fewvit.FewvitError, match=r"i\.fv was rebuilt with another model"):
        list(stream)


@pytest.mark.parametrize("large", [1, 9999])
def test_a_stream_follows_edits(large, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "LARGE", large)
    index = fewvit.Index.build(photos, tmp_path / "i.fv", **TINY)
    stream = index.predict_many(picture("a") for _ in range(300))
    assert next(stream).label == "a"
    fewvit.Index(index.path).rename("a", "z")
    assert list(stream)[-1].label == "z"


@pytest.mark.parametrize("same_object", [True, False])
def test_the_next_answer_shows_an_edit_made_in_the_loop(same_object, index):
    editor, labels = index if same_object else fewvit.Index(index.path), []
    for answer in index.predict_many([picture("a")] * 8):
        labels.append(answer.label)
        editor.rename(answer.label, answer.label + "'")
    assert labels == ["a" + "'" * number for number in range(8)]


def test_a_busy_file_never_brings_back_what_this_index_removed(index):
    assert index.predict(picture("a")).label == "a"
    index.remove("a")
    with ThreadPoolExecutor(1) as pool, closing(sqlite3.connect(index.path)) as writer:
        writer.execute("BEGIN EXCLUSIVE")
        answer = pool.submit(index.predict, picture("a"))
        wait([answer], 1.5 * live.PATIENCE)
    assert answer.result().label != "a"
