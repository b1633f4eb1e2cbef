"""Embedding as a stream, and the cache."""

import shutil
import time
from itertools import count, islice

import numpy as np
import pytest
import torch
from PIL import Image

import fewvit
from fewvit.encoders import ensemble
from fewvit.encoders.cache import Cache, digest
from fewvit.threads import WAIT_SECONDS, cores
from helpers import TINY, picture, probabilities


@pytest.fixture
def decoded(monkeypatch):
    """Count the images that are embedded, by the thumbnails that are made."""
    made, thumbnail = [], ensemble.thumbnail
    monkeypatch.setattr(ensemble, "thumbnail", lambda image: made.append(1) or thumbnail(image))
    return made


def test_nothing_is_embedded_twice(decoded, photos, strangers, tmp_path, monkeypatch):
    monkeypatch.setenv("FEWVIT_CACHE", str(tmp_path / "cache"))
    index = fewvit.Index.build(photos, tmp_path / "a.fv", **TINY)
    fewvit.Index.build(
        shutil.copytree(photos, tmp_path / "moved"), tmp_path / "b.fv", head="ridge", **TINY
    )
    assert len(decoded) == 48
    shutil.rmtree(tmp_path / "cache")
    assert index.add("x", strangers / "x") == 5 and len(decoded) == 53
    assert index.add("x", strangers / "x") == 0
    fewvit.Index.build(strangers / "x", tmp_path / "c.fv", seed=1, **TINY)
    assert len(decoded) == 58  # Other weights give other vectors.


def test_the_cache_is_bounded_and_forgets_the_oldest_first(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWVIT_CACHE", str(tmp_path))
    cache = Cache("test", limit=1000, shard_digits=0)
    for number in range(50):
        cache.put(digest(number), bytes(196))
    assert sum(path.stat().st_size for path in (tmp_path / "test").iterdir()) <= 1000
    assert cache.get(digest(0)) is None


def test_pruning_spares_what_the_cache_did_not_write(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWVIT_CACHE", str(tmp_path))
    (tmp_path / "test" / digest("a folder")).mkdir(parents=True)
    theirs = [tmp_path / "test" / name for name in ("thesis.tex", digest("theirs"), "ab" * 16)]
    for path in theirs:
        path.write_text("precious" * 100)
    cache = Cache("test", limit=1000, shard_digits=0)
    for number in range(50):
        cache.put(digest(number), bytes(196))
    assert {path.read_text() for path in theirs} == {"precious" * 100}
    assert cache.get(digest(0)) is None and len(list((tmp_path / "test").iterdir())) <= 9


@pytest.mark.parametrize(
    "change",
    [{"fit": "crop"}, {"fit": "pad"}, {"precision": "int8"}, {"extra_views": 1}, {"seed": 1}],
)
def test_a_warm_cache_gives_the_answers_of_an_empty_one(change, tmp_path, monkeypatch):
    data = {name: [picture(name, n).resize((60, 20)) for n in range(3)] for name in "abc"}

    def answers(cache, **how):
        monkeypatch.setenv("FEWVIT_CACHE", str(tmp_path / cache))
        index = fewvit.Index.build(data, tmp_path / "i.fv", force=True, **TINY, **how)
        return probabilities(index, data["a"])

    usual = answers("warm")
    assert np.array_equal(answers("warm", **change), changed := answers("empty", **change))
    assert not np.array_equal(usual, changed)


@pytest.fixture(params=["index", "model"])
def source(request, index, photos):
    if request.param == "index":
        return index
    return fewvit.train(photos, head="transfg", episodes=2, **TINY)


def test_an_endless_generator_is_read_only_a_little_ahead(source):
    drawn = count()
    answers = source.predict_many(picture("a", next(drawn) % 3) for _ in count())
    assert len(list(islice(answers, 5))) == 5
    assert next(drawn) < 80 + 8 * cores()


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_a_camera_loop_may_reuse_its_buffer(kind, source):
    frames = [np.array(picture(name)) for name in "abcdef" * 3]

    def camera():
        buffer = kind(np.zeros_like(frames[0]))
        for frame in frames:
            buffer[:] = kind(frame)
            yield buffer

    assert list(source.predict_many(camera())) == list(source.predict_many(frames))


def test_a_generator_may_close_what_it_yielded(index, photos, tmp_path):
    paths = sorted((photos / "a").iterdir())
    (tmp_path / "cut.png").write_bytes(paths[0].read_bytes()[:200])

    def opened():
        for path in [*paths, tmp_path / "cut.png"]:
            with Image.open(path) as image:
                yield image

    *whole, cut = index.predict_many(opened())
    assert [a.top for a in whole] == [a.top for a in index.predict_many(paths)] and cut.error


def test_a_frame_that_was_waited_for_is_answered_before_the_next_is_asked_for(index):
    answered = []

    def camera():
        for number in range(4):
            assert len(answered) == number
            time.sleep(3 * WAIT_SECONDS)
            yield picture("a", number)

    for answer in index.predict_many(camera()):
        answered.append(answer)
    assert len(answered) == 4


def test_a_generators_error_comes_after_its_answers(index):
    def frames():
        yield from [picture("a")] * 5
        raise ConnectionError

    answers = index.predict_many(frames())
    assert len(list(islice(answers, 5))) == 5
    with pytest.raises(ConnectionError):
        next(answers)
