"""Calibration, "unknown", evaluate, the report and check."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax
from scipy.stats import binomtest
from sklearn import metrics as oracle

import fewvit
from fewvit.calibration import metrics
from fewvit.calibration.calibration import Outcome, calibrate, fit_temperature, outcomes
from fewvit.calibration.folds import Exposure, deal_folds, without_closest_mates
from fewvit.calibration.holdout import calibrate_on_enrolled, cross_validate, hold_out
from fewvit.heads.fitter import Fitter
from fewvit.heads.memory import Memory
from fewvit.heads.ranking import Gallery, lead_of
from fewvit.heads.support import Support
from helpers import TINY, picture, write_classes
from vectors import answers, index_of


def test_statistics_match_scipy_and_scikit_learn():
    for right, total in ((0, 5), (7, 20), (20, 20)):
        assert metrics.wilson_interval(right, total) == pytest.approx(
            binomtest(right, total).proportion_ci(method="wilson"), abs=1e-6
        )
    scores = np.random.default_rng(0).integers(8, size=60)
    assert metrics.auroc(scores[:25], scores[25:]) == pytest.approx(
        oracle.roc_auc_score(np.arange(60) < 25, scores)
    )
    assert metrics.calibration_error([0.95, 0.95, 0.55, 1], [1, 0, 1, 1]) == pytest.approx(
        (0.9 + 0.45) / 4
    )


def too_sharp(count, seed):
    """Logits that are three times too sharp, and standard normal familiarity."""
    rng = np.random.default_rng(seed)
    logits = -np.sort(rng.normal(0, 2, (count, 8)))
    ranks = [rng.choice(8, p=softmax(row)) for row in logits]
    return [
        Outcome(3 * row, rank, 0, {"contrast": rng.normal()})
        for row, rank in zip(logits, ranks, strict=True)
    ]


def test_calibration_recovers_the_temperature_and_keeps_its_promises():
    fitted = calibrate(too_sharp(2000, 0), "contrast", keep=0.8, coverage=0.9)
    assert fitted.temperature == pytest.approx(3, rel=0.07)
    fresh = too_sharp(3000, 1)
    assert np.mean([o.familiarity["contrast"] >= fitted.threshold for o in fresh]) == pytest.approx(
        0.8, abs=0.03
    )
    truths = np.array([softmax(o.logits / fitted.temperature)[o.rank] for o in fresh])
    assert (truths >= fitted.cutoff).mean() == pytest.approx(0.9, abs=0.03)


def test_a_few_right_answers_do_not_make_certainty():
    right = [Outcome(np.array([1.0, 0.0]), 0, 0, {})] * 8
    assert softmax(right[0].logits / fit_temperature(right))[0] == pytest.approx(0.9, abs=1e-3)


class Exemplars(Fitter):
    def __init__(self):
        self.head = fewvit.Head()

    def fit(self, vectors, classes):
        return Memory(vectors, classes, "cosine", 20.0)


def test_twin_photos_do_not_flatter_the_calibration():
    rng = np.random.default_rng(0)
    centres, classes = rng.standard_normal((40, 32)), np.arange(40).repeat(6)

    def shoot(labels):
        return (centres[labels] + 1.2 * rng.standard_normal((len(labels), 32))).astype("float32")

    twins = shoot(classes[::2]).repeat(2, axis=0)
    support = Support(twins, classes, [rng.bytes(8).hex() for _ in classes])
    gallery = Gallery(Exemplars().fit(twins, classes), np.arange(40))
    held_out, lead = hold_out(Exemplars(), support, Exposure()), lead_of(gallery, support)
    naive = calibrate([held.outcome for held in held_out.runs[0].values()], "contrast")
    careful = calibrate_on_enrolled(held_out, np.bincount(classes), lead, "contrast")
    queries = shoot(classes)
    judged = outcomes(gallery.rankings(queries), classes, queries, support.vectors_of)
    later = [result.familiarity["contrast"] for result in judged]
    assert np.mean(np.array(later) >= naive.threshold) < 0.7
    assert np.mean(np.array(later) >= careful.threshold) > 0.9
    assert careful.temperature > naive.temperature


@pytest.mark.parametrize("final", ["centred", "plain"])
def test_a_head_may_choose_another_metric_in_the_folds(final, tmp_path):
    class Fickle(fewvit.Head):
        def fit(self, embeddings, labels):
            is_centred = (len(labels) == 200) == (final == "centred")
            offset = -embeddings.mean(0) * is_centred
            means = fewvit.class_means(embeddings, labels) + offset
            return Memory(means, metric="cosine", scale=20, offset=offset)

    rng, classes = np.random.default_rng(0), np.tile(np.arange(20), 40)
    scatter = rng.standard_normal((20, 32))[classes] + 1.3 * rng.standard_normal((800, 32))
    vectors = (8 + scatter).astype("float32")
    index = index_of(tmp_path / "i.fv", vectors[:200], classes[:200], Fickle)
    found = answers(index, vectors[200:])
    accuracy = np.mean([int(answer.label) for answer in found] == classes[200:])
    assert np.mean([answer.confidence for answer in found]) == pytest.approx(accuracy, abs=0.1)
    assert 0.85 < np.mean([not answer.unknown for answer in found]) < 0.995


@pytest.mark.parametrize("apart", [True, False])
def test_no_image_is_scored_against_itself(apart):
    support = Support(
        np.eye(13, dtype="float32"),
        np.array([0] * 7 + [1] * 3 + [2] * 2 + [3]),
        list("abcdefghijklm"),
    )
    folds = deal_folds(support, 99, 99)
    folds = [without_closest_mates(support, fold) if apart else fold for fold in folds]
    found = cross_validate(Exemplars(), support, folds)
    assert sorted(found) == list(range(12))
    # Against itself an image would score 1. Against all others it is 0, and their count adds a bit.
    assert max(held.outcome.familiarity["similarity"] for held in found.values()) < 0.1
    assert np.array_equal(support.vectors, np.eye(13))


def test_one_class_can_tell_itself_from_everything_else(strangers, tmp_path):
    own = [picture("a", n, noise=8) for n in range(30)]
    index = fewvit.Index.build({"a": own[:8]}, tmp_path / "i.fv", **TINY)
    assert np.mean([a.unknown for a in index.predict_many(own[8:])]) < 0.2
    assert np.mean([a.unknown for a in index.predict_many(strangers)]) > 0.8


def test_calibrating_on_separate_photos_adds_a_shortlist_and_survives_edits(
    index, later, photos, strangers, cli
):
    assert (
        index.info()["calibration"]["kind"] == "enrolled"
        and index.predict(picture("a")).shortlist is None
    )
    assert "neither enrolled" in cli("index", "calibrate", index.path, photos, ok=False).stderr
    cli("index", "calibrate", index.path, later, "--unknown", strangers, "--keep", 0.8)
    assert "60 separate images" in cli("index", "info", index.path).stdout
    figures = fewvit.evaluate(index, later)
    assert figures["known_kept"] == pytest.approx(0.8, abs=0.03) and figures["coverage"] >= 0.9
    assert any("duplicate calibration images" in warning for warning in figures["warnings"])
    assert "unknown (closest: " in cli("predict", index.path, strangers).stdout
    index.remove("a")
    index.rename("b", "bee")
    assert {"kind": "separate", "images": 50, "keep": 0.8}.items() <= index.info()[
        "calibration"
    ].items()


def test_evaluate_agrees_with_predict_and_counts_missing_labels(index, later, strangers):
    index.remove("f")
    figures = fewvit.evaluate(index, later, unknown=strangers)
    answers = list(index.predict_many(later))
    actual, predicted = [a.path[-8] for a in answers], [a.label for a in answers]
    assert figures["images"] == 60 and figures["missing_labels"] == {"f": 10}
    assert figures["accuracy"] == oracle.accuracy_score(actual, predicted)
    assert list(figures["recall"].values()) == pytest.approx(
        oracle.recall_score(actual, predicted, average=None)
    )
    assert figures["balanced_accuracy"] == pytest.approx(
        oracle.balanced_accuracy_score(actual, predicted)
    )
    assert figures["top5_accuracy"] == 50 / 60 and figures["confused"][0]["actual"] == "f"
    assert figures["known_kept"] == np.mean([not a.unknown for a in answers[:50]])
    assert figures["unknown_rejected"] == np.mean(
        [a.unknown for a in index.predict_many(strangers)]
    )


def test_evaluate_warns_of_all_that_flatters(model_folder, tmp_path):
    data = model_folder.parent / "data"
    index = fewvit.Index.build(data, tmp_path / "i.fv", model=model_folder)
    warnings = " ".join(fewvit.evaluate(index, data, unknown=data)["warnings"])
    for phrase in (
        "duplicate enrolled",
        "duplicate training",
        "are not new",
        "not unknown",
        "unreliable",
    ):
        assert phrase in warnings


def test_the_report_is_small_self_contained_and_keeps_labels_as_text(tmp_path):
    labels = [f"<script>document.title='run'</script>&{c}" for c in range(1000)]
    index = fewvit.Index.build(
        {name: [picture(name, 0), picture(name, 1)] for name in labels}, tmp_path / "i.fv", **TINY
    )
    page = tmp_path / "report.html"
    fewvit.evaluate(
        index, {name: picture(name, 2) for name in labels}, unknown=[picture("z")], report=page
    )
    assert page.stat().st_size < 500_000 and not re.search(
        r"<script|(src|href)=\"(?!data:)", page.read_text()
    )
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not installed, so the page was not opened")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom" + " --no-sandbox" * (
        os.geteuid() == 0
    )
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path}/profile", page.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>fewvit report</title>" in shown and "&lt;script&gt;" in shown
    assert shown.count("<circle") == 41 and shown.count('class="mistake"') == 16


def test_the_terminal_shows_labels_as_text(index, photos, cli):
    index.rename("a", "red\x1b[31m\nline")
    for printed in (cli("predict", index.path, photos / "a"), cli("index", "info", index.path)):
        assert r"red\x1b[31m\nline" in printed.stdout


def test_check_finds_each_kind_of_problem(tmp_path, cli):
    data = write_classes(write_classes(tmp_path, ["Red Apple", "red_apple"], 10), ["rare"], 1)
    (data / "hollow").mkdir()
    (data / "rare/bad.jpg").write_text("?")
    shutil.copy(data / "Red Apple/00.png", data / "Red Apple/copy.png")
    shutil.copy(data / "Red Apple/01.png", data / "red_apple/copy.png")
    (found,) = cli("check", data, "--json").records
    assert (found["empty_classes"], found["small_classes"]) == (["hollow"], {"rare": 1})
    assert found["similar_names"] == [["Red Apple", "red_apple"]] and "rare" in found["imbalance"]
    assert [
        len(found[key]) for key in ("unreadable", "duplicates_within", "duplicates_across")
    ] == [1, 1, 1]
    assert "bad.jpg" in cli("check", data, "--strict", ok=False).stdout


def test_check_with_embeddings_finds_a_wrong_label_and_a_near_duplicate(tmp_path):
    data = write_classes(tmp_path, "abcdef", 12, noise=12)
    picture("b", 50, noise=12).save(data / "a/wrong.png")
    Image.open(data / "c/00.png").save(data / "c/again.bmp")
    found = fewvit.check(data, embed=True, **TINY)
    assert [(s["path"], s["likely"]) for s in found["suspect_labels"]] == [
        (str(data / "a/wrong.png"), "b")
    ]
    assert [str(data / "c/00.png"), str(data / "c/again.bmp")] in found["near_duplicates"]
