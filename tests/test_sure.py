"""`index calibrate --max-error`: the bound, and everything that follows `sure`."""

import csv
import shutil

import numpy as np
import pytest
from scipy.stats import beta

import fewvit
from fewvit import FewvitError
from fewvit.calibration.promise import photos_needed, promise
from fewvit.gallery import fitting
from helpers import TINY, picture, write_classes
from serving import uploads
from test_near_copies import frame, scene


def noisy(labels, each, seed, noise=60):
    return {k: [picture(k, number, seed, noise) for number in range(each)] for k in labels}


@pytest.fixture(scope="module")
def promised(photos, tmp_path_factory):
    index = fewvit.Index.build(photos, tmp_path_factory.mktemp("sure") / "i.fv", **TINY)
    index.calibrate(noisy("abcdef", 60, seed=2), max_error=0.05)
    return index.path


@pytest.fixture
def careful(promised, tmp_path):
    return fewvit.Index(shutil.copy(promised, tmp_path))


@pytest.mark.parametrize("error", [0.001, 0.01, 0.02, 0.05, 0.3])
def test_the_photos_needed_are_clopper_and_pearsons(error):
    count = photos_needed(error)
    assert beta.ppf(0.9, 1, count) <= error < beta.ppf(0.9, 1, count - 1)
    for photos, share in ((count, 1), (count - 1, 0)):
        assert promise(np.arange(photos, dtype=float), np.zeros(photos), error).share == share


@pytest.mark.parametrize(("floor", "rise"), [(0.0, 0.3), (0.021, 0.0), (0.015, 0.05), (0.005, 0.1)])
@pytest.mark.parametrize("count", [300, 1500])
def test_the_true_error_exceeds_the_promise_in_under_a_tenth_of_calibrations(floor, rise, count):
    """Doubt is uniform, and an answer is wrong with the chance floor + rise * doubt ** 3."""
    rng, broken, shares = np.random.default_rng(0), 0, []
    for _ in range(200):
        doubts = rng.random(count)
        above, share = promise(-doubts, rng.random(count) < floor + rise * doubts**3, 0.02)
        broken += above is not None and floor + rise * min(1, -above) ** 3 / 4 > 0.02
        shares.append(share)
    assert broken <= 20
    assert floor or np.mean(shares) > 0.2


def test_ties_are_accepted_together_or_not_at_all():
    wrong = np.arange(400) >= 300
    assert promise(np.ones(400), wrong, 0.02).above is None


def test_sure_answers_keep_the_promise_on_later_photos(careful):
    figures = fewvit.evaluate(careful, noisy("abcdef", 100, seed=3))
    assert 1 - figures["accuracy"] > 0.05 >= figures["sure_error"]
    said = careful.info()["calibration"]["sure_share"]
    assert figures["sure_share"] == pytest.approx(said, abs=0.1) and said > 0.3


def test_sure_is_null_until_it_is_asked_for_and_after_an_undo(careful):
    assert careful.predict(picture("a", 50, noise=0)).to_json()["sure"] is True
    careful.undo()
    answer = careful.predict(picture("a", 50, noise=0)).to_json()
    assert answer["sure"] is None and isinstance(answer["familiarity"], float)


def test_a_stranger_that_is_called_sure_is_an_error(index):
    own = noisy("abcdef", 20, seed=2, noise=10)
    assert index.calibrate(own, max_error=0.05)["sure_share"] > 0.9
    twins = [picture("a", number, 7, noise=10) for number in range(60)]
    assert index.calibrate(own, unknown=twins, max_error=0.05)["sure_share"] < 0.6
    index.calibrate(own, max_error=0.05)
    figures = fewvit.evaluate(index, noisy("bc", 10, seed=4, noise=10), unknown=twins)
    assert figures["sure_error"] > 0.5 and "was promised" in " ".join(figures["warnings"])


def test_too_few_photos_promise_nothing_and_say_how_many(index, later, cli):
    result = cli("index", "calibrate", index.path, later, "--max-error", 0.02)
    assert (
        "at least 114 calibration photos" in result.stderr and "will be sure" not in result.stdout
    )
    assert {answer.sure for answer in index.predict_many(later)} == {False}
    assert "cannot be promised" in cli("index", "info", index.path).stdout


def test_a_burst_counts_once(tmp_path):
    data = {label: [scene(label, number) for number in range(4)] for label in "abc"}
    index = fewvit.Index.build(data, tmp_path / "i.fv", **TINY)
    bursts = {k: [frame(scene(k, 9 + n % 2), n) for n in range(40)] for k in "abc"}
    found = index.calibrate(bursts, max_error=0.1)
    assert (found["images"], found["independent"], found["sure_share"]) == (120, 6, 0)


@pytest.mark.parametrize("value", [0, 1, 2, -0.1, float("nan")])
def test_the_error_must_be_a_share(index, later, value):
    with pytest.raises(FewvitError, match="max-error"):
        index.calibrate(later, max_error=value)


@pytest.mark.parametrize("large", [False, True])
def test_edits_renew_the_threshold(large, photos, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(fitting, "LARGE", 2 if large else fitting.LARGE)
    index = fewvit.Index.build(photos, tmp_path / "i.fv", head="protonet", **TINY)
    before = index.calibrate(noisy("abcdef", 30, seed=2, noise=20), max_error=0.05)
    assert before["sure_share"] > 0.8 and index.info()["approximate"] == large
    ids = {label: [photo["id"] for photo in index.list(label)] for label in "ab"}
    index.move("b", ids["a"])
    index.move("a", ids["b"])
    assert "no answer is sure" in caplog.text
    assert not any(answer.sure for answer in index.predict_many(photos))
    index.undo()
    index.undo()
    assert index.info()["calibration"]["sure_above"] == pytest.approx(before["sure_above"], 1e-3)


def test_a_class_that_came_after_the_calibration_is_not_sure(careful):
    careful.add("w", [picture("w", number) for number in range(8)])
    new, old = careful.predict_many([picture(label, 50, noise=0) for label in "wa"])
    assert (new.label, new.unknown, new.sure, old.sure) == ("w", False, False, True)
    careful.calibrate(noisy("abcdefw", 30, seed=2, noise=20), max_error=0.05)
    assert careful.predict(picture("w", 50, noise=0)).sure


def test_the_sheet_the_folders_the_inbox_and_the_report_follow_sure(careful, tmp_path, cli):
    pile = write_classes(tmp_path / "pile", "abcdef", 10, seed=5, noise=60)
    answers = list(careful.predict_many(pile, collect=True))
    unsure = [answer for answer in answers if not answer.sure]
    assert sum(not answer.unknown for answer in unsure) > 0 and len(unsure) < len(answers)
    assert sum(sum(group["seen"]) for group in careful.inbox()) == len(unsure)

    out, sheet = tmp_path / "sorted", tmp_path / "a.csv"
    printed = cli("predict", careful.path, pile, "--csv", sheet, "--sort-into", out).stdout
    rows = list(csv.DictReader(sheet.read_text("utf-8-sig").splitlines()))
    assert [row["sure"] for row in rows] == [str(answer.sure).lower() for answer in answers]
    waiting = len(list(out.glob("_unsure/*/*.png")))
    assert waiting == printed.count("(not sure)") == sum(not each.unknown for each in unsure)
    assert fewvit.check(out)["images"] == len(answers) - len(unsure)

    fewvit.evaluate(careful, pile, report=tmp_path / "r.html")
    assert 'alt="Error against the share accepted"' in (tmp_path / "r.html").read_text()


def test_the_server_follows_sure(server):
    server.index.calibrate(noisy("abcdef", 20, seed=2, noise=25), max_error=0.05)
    results = server.ok("POST", "/v1/predict", files=uploads("a", 4) + uploads("w", 1))["results"]
    assert any(each["sure"] for each in results[:4]) and results[4]["sure"] is False
    assert server.ok("GET", "/v1/health")["calibration"]["max_error"] == 0.05
