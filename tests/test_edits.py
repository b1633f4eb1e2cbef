"""Edits: what they leave, how they meet each other, and what they keep of a calibration."""

import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

import fewvit
from fewvit.gallery import changes, fitting
from fewvit.store.connection import reading
from helpers import TINY, picture
from walk import QUERIES, Walk


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(
    ("seed", "head"), list(enumerate(["whitened", "matching", "ridge", "protonet"]))
)
def test_any_edits_and_reopenings_equal_a_fresh_build(
    seed, head, compressed, model_folder, tmp_path, monkeypatch
):
    if compressed:
        monkeypatch.setattr(fitting, "LARGE", 1)
    walk = Walk([seed, compressed], tmp_path, model=model_folder, head=head)
    for step in range(40):
        walk.step()
        walk.check()
        if step % 5 == 4 and walk.can_be_built():
            if compressed:
                walk.index.refit()
            found, expected = (list(i.predict_many(QUERIES)) for i in (walk.index, walk.fresh()))
            for ours, theirs in zip(found, expected, strict=True):
                if compressed:  # There, a fit and a query round differently.
                    assert dict(ours.top) == pytest.approx(dict(theirs.top), abs=1e-4)
                    assert ours.familiarity == pytest.approx(theirs.familiarity, abs=1e-4)
                    ours = replace(ours, top=theirs.top, confidence=theirs.confidence)
                    ours = replace(ours, familiarity=theirs.familiarity)
                assert replace(ours, nearest=Path(ours.nearest).name) == replace(
                    theirs, nearest=Path(theirs.nearest).name
                )


@pytest.mark.parametrize("seed", range(3))
def test_an_index_holds_what_its_user_meant(seed, tmp_path):
    walk, steps = Walk(seed, tmp_path, **TINY), set()
    for _ in range(120):
        steps.add(walk.step())
        walk.check()
    assert {"sync", "undo", "drop", "move_file"} <= steps


def test_ids_are_never_used_twice(index):
    def ids():
        with reading(index.path) as reader:
            return {photo.id for photo in reader.photos()}

    before = ids()
    index.remove("f")
    index.add("f", [picture("f", n) for n in range(8)])
    assert len(ids()) == 48 and len(ids() & before) == 40


def test_enrolling_the_calibration_photos_keeps_the_rate_that_was_asked(
    index, photos, later, tmp_path, caplog
):
    index.calibrate(later, keep=0.99)
    for label in "abcdef":
        index.add(label, later / label)
    calibration = index.info()["calibration"]
    both = {label: [photos / label, later / label] for label in "abcdef"}
    usual = fewvit.Index.build(both, tmp_path / "usual.fv", **TINY).info()["calibration"]
    assert (calibration["kind"], calibration["keep"]) == ("enrolled", 0.99)
    assert calibration["threshold"] < usual["threshold"]
    assert "keeps 99%" in caplog.text and "index calibrate" in caplog.text


def during_fits(monkeypatch, meanwhile):
    """Call `meanwhile(number)` in the slow part of an edit, but not of the edits that it makes."""
    fit, fits = fitting.fit, []

    def interrupted(*arguments):
        fits.append(len(fits))
        with monkeypatch.context() as patch:
            patch.setattr(fitting, "fit", fit)
            meanwhile(fits[-1])
        return fit(*arguments)

    monkeypatch.setattr(fitting, "fit", interrupted)
    return fits


def test_the_file_is_not_locked_while_an_edit_fits(index, monkeypatch):
    def lock(_):
        with closing(sqlite3.connect(index.path, timeout=0)) as database:
            database.execute("BEGIN EXCLUSIVE")

    fits = during_fits(monkeypatch, lock)
    index.add("x", picture("x"))
    index.remove("a")
    index.refit()
    assert len(fits) == 3


@pytest.mark.parametrize("rivals", [1, changes.TRIES])
def test_an_edit_that_is_overtaken_starts_again(rivals, tmp_path, monkeypatch):
    data = {label: [picture(label, n) for n in range(3)] for label in "abx012"[: 3 + rivals]}
    index = fewvit.Index.build({k: data[k] for k in "ab"}, tmp_path / "i.fv", **TINY)
    fresh = fewvit.Index.build(data, tmp_path / "fresh.fv", **TINY)

    def overtake(number):
        if number < rivals:
            fewvit.Index(index.path).add(str(number), data[str(number)])

    fits = during_fits(monkeypatch, overtake)
    assert index.add("x", data["x"]) == 3 and len(fits) == rivals + 1
    assert list(index.predict_many(QUERIES)) == list(fresh.predict_many(QUERIES))


def test_an_edit_cannot_reach_an_index_that_was_rebuilt_meanwhile(index, strangers, monkeypatch):
    during_fits(
        monkeypatch,
        lambda _: fewvit.Index.build(strangers, index.path, force=True, fit="crop", **TINY),
    )
    with pytest.raises(fewvit.FewvitError, match="rebuilt with another model"):
        index.add("new", picture("new"))
    assert sorted(index.info()["classes"]) == list("wxyz")
