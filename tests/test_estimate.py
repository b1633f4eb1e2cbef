"""The accuracy that an index expects on later photos."""

import shutil

import numpy as np
import pytest
from scipy.stats import binomtest

import fewvit
from fewvit.calibration.estimate import Guess, from_folds
from fewvit.gallery import fitting, health
from helpers import ROOT, TINY, TINY_FLAGS, picture
from vectors import answers, index_of


def noisy(sizes, noise=70):
    return {k: [picture(k, n, noise=noise) for n in range(size)] for k, size in sizes.items()}


@pytest.mark.parametrize("each", [2, 5])
def test_the_estimate_is_near_the_truth_and_its_interval_holds_it(each, tmp_path):
    errors = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        centres, classes = rng.standard_normal((40, 32)), np.arange(40).repeat(each + 10)
        vectors = (centres[classes] + 1.5 * rng.standard_normal((len(classes), 32))).astype("f4")
        enrolled = np.arange(len(classes)) % (each + 10) < each
        index = index_of(tmp_path / f"{seed}.fv", vectors[enrolled], classes[enrolled], "protonet")
        named = [int(answer.label) for answer in answers(index, vectors[~enrolled])]
        truth, estimate = np.mean(named == classes[~enrolled]), index.info()["estimate"]
        assert estimate["interval"][0] < truth < estimate["interval"][1]
        errors.append(estimate["accuracy"] - truth)
    assert -0.1 < np.mean(errors) < 0.02


def test_a_large_easy_class_does_not_hide_a_small_hard_one():
    run = [Guess(0, 0, 95)] * 95 + [Guess(1, 0, 5)] * 5
    estimate = from_folds([run], np.array([95, 5]), covered=2, independent=100)
    assert estimate.accuracy == pytest.approx(0.5) and estimate.confused == [[0, 1, 5]]


@pytest.mark.parametrize(
    ("sizes", "why"),
    [
        ((1, 1, 1), "Add more"),
        ((9,), "two classes"),
        ((9, 1), "Add more"),
        ((5, 5, 1, 1, 1), "Add more"),
    ],
)
def test_it_is_null_where_the_photos_cannot_tell(sizes, why, tmp_path):
    data = noisy(dict(zip("abcde", sizes, strict=False)))
    facts = fewvit.Index.build(data, tmp_path / "i.fv", inspect=False, **TINY).info()
    assert facts["estimate"] is None and why in facts["why_no_estimate"]


def test_an_older_index_gets_one_from_a_refit(tmp_path):
    index = fewvit.Index(shutil.copy(ROOT / "tests/formats/1/index.fv", tmp_path))
    assert "index refit" in index.info()["why_no_estimate"]
    index.refit()
    assert index.info()["estimate"] and index.info()["why_no_estimate"] is None


@pytest.mark.parametrize("copies", [2, 3, 6])
def test_near_copies_are_noticed_and_the_interval_still_holds_the_truth(copies, tmp_path):
    rng, classes = np.random.default_rng(0), np.arange(12)
    centres = rng.standard_normal((12, 32))

    def shoot(around, spread):
        return (around + spread * rng.standard_normal(around.shape)).astype("f4")

    vectors = shoot(shoot(centres, 1.5).repeat(copies, axis=0), 0.1)
    index = index_of(tmp_path / "i.fv", vectors, classes.repeat(copies), "protonet")
    named = [int(a.label) for a in answers(index, shoot(centres.repeat(20, axis=0), 1.5))]
    estimate = index.info()["estimate"]
    assert estimate["interval"][0] < np.mean(named == classes.repeat(20)) < 0.7
    assert "much alike" in estimate["next_step"]


def test_calibration_photos_give_their_own_accuracy(tmp_path):
    data = noisy(dict.fromkeys("abcdef", 12))
    index = fewvit.Index.build(data, tmp_path / "i.fv", shots=1, **TINY)
    separate = {label: images[2:] for label, images in data.items()}
    index.calibrate(separate)
    for _ in range(2):
        estimate, right = index.info()["estimate"], fewvit.evaluate(index, separate)["accuracy"]
        wilson = binomtest(round(60 * right), 60).proportion_ci(method="wilson")
        assert estimate["accuracy"] == right < 1 and estimate["interval"] == pytest.approx(wilson)
        index.add("a", data["a"][1])


def scattered(tmp_path, each, spread, head=None):
    """Classes 0 and 1 look alike."""
    rng, classes = np.random.default_rng(0), np.arange(6).repeat(each)
    centres = rng.standard_normal((6, 32))[[0, 0, 2, 3, 4, 5]]
    vectors = centres[classes] + spread * rng.standard_normal((len(classes), 32))
    return index_of(tmp_path / f"{each}-{spread}.fv", vectors.astype("f4"), classes, head)


@pytest.mark.parametrize("large", [50_000, 2])
def test_confused_classes_are_named_and_follow_edits(large, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "LARGE", large)
    index = scattered(tmp_path, 10, 0.6)
    index.rename("1", "double")
    estimate = index.info()["estimate"]
    assert [pair["labels"] for pair in estimate["confused"]] == [["0", "double"]]
    assert "'0' and 'double'" in estimate["next_step"]
    index.remove("double")
    assert index.info()["estimate"]["confused"] == []


def test_the_next_step_fits_the_index(tmp_path, monkeypatch):
    thin, good = scattered(tmp_path, 3, 1.5), scattered(tmp_path, 6, 0.6)
    good.remove("1")
    assert "6 classes with fewer than 5" in thin.info()["estimate"]["next_step"]
    assert "index calibrate" in good.info()["estimate"]["next_step"]
    monkeypatch.setattr(health, "DEFAULT_BACKBONE", TINY["backbone"])
    assert "--recipe accurate" in thin.info()["estimate"]["next_step"]


def test_a_build_ends_with_it(photos, tmp_path, cli):
    build = ["index", "build", photos, "--out", tmp_path / "i.fv", "--force", *TINY_FLAGS]
    assert "No estimate" in cli(*build, "--shots", 1).stdout
    estimate = cli(*build, "--json").records[0]["estimate"]
    for printed in (cli(*build).stdout, cli("index", "info", tmp_path / "i.fv").stdout):
        assert f"about {estimate['accuracy']:.0%} right" in printed
        assert estimate["next_step"] in printed
