"""One answer, whatever runs the encoders. torch on the CPU stands in for a GPU."""

import numpy as np
import pytest
import torch

import fewvit
from fewvit.answering.live import LiveIndex
from fewvit.building.recogniser import engine_in_torch
from fewvit.calibration.calibration import ENGINE_SLACK, Outcome, calibrate
from fewvit.store import manifest
from helpers import picture


@pytest.fixture(params=["fp32", "int8"])
def built(request, siglip, photos, tmp_path):
    how = siglip | {"recipe": "accurate", "second_backbone": siglip["backbone"]}
    return fewvit.Index.build(photos, tmp_path / "i.fv", precision=request.param, **how)


def in_torch(index, monkeypatch):
    monkeypatch.setattr("fewvit.networks.devices.half_precision", lambda _: torch.bfloat16)
    other = fewvit.Index(index.path)
    other._live = LiveIndex(index.path, "gpu", lambda *given: engine_in_torch(*given[:2], "cpu"))
    return other


def test_labels_confidence_and_unknown_agree_across_engines(built, later, strangers, monkeypatch):
    sources = built, in_torch(built, monkeypatch)
    graph, other = (list(source.predict_many([later, strangers])) for source in sources)
    assert {answer.unknown for answer in graph} == {False, True}
    pairs, is_exact = list(zip(graph, other, strict=True)), built.info()["precision"] == "fp32"
    gaps = np.array([abs(a.confidence - b.confidence) for a, b in pairs])
    assert gaps.max() < 1e-3 if is_exact else 0 < gaps.mean() < 0.03
    assert all(a.label == b.label for a, b in pairs if is_exact or a.confidence > 0.7)
    assert np.mean([a.unknown != b.unknown for a, b in pairs]) <= (0 if is_exact else 0.03)


def test_a_vector_does_not_depend_on_its_batch(built, monkeypatch):
    photo, glaring = np.asarray(picture("a")), np.full((24, 24, 3), 255, np.uint8)
    batch = [glaring, photo, *(picture(name) for name in "bcdefgh")]
    assert np.array_equal(built.embed(photo)[0], built.embed(batch)[1])
    other = in_torch(built, monkeypatch)
    np.testing.assert_allclose(other.embed(photo)[0], other.embed(batch)[1], atol=5e-3)


def test_a_large_job_keeps_to_the_engine_of_a_small_one(index, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    alone, *_, last = index.predict(picture("a")), *index.predict_many([picture("a")] * 600)
    assert last == alone


def test_unknown_allows_for_another_engine_in_every_calibration(built, later, monkeypatch):
    def thresholds():
        found = []
        for step in (built.rebuild, built.refit, lambda: built.calibrate(later), built.refit):
            step()
            found.append(built.info()["calibration"]["threshold"])
        built.undo()
        return np.array(found)

    first, allowing = built.info()["calibration"]["threshold"], thresholds()
    monkeypatch.setattr(manifest, "ENGINE_SLACK", 0.0)
    assert first == pytest.approx(allowing[0])
    assert set(np.sign(thresholds() - allowing)) == {built.info()["precision"] == "int8"}


def test_the_slack_keeps_the_rate_if_familiarity_falls_by_that_much():
    scores = np.random.default_rng(0).normal(5, 2, 20_000)
    blank = Outcome(np.array([1.0, 0.0]), 0, 0, {})
    known = [blank._replace(familiarity={"image": score}) for score in scores]
    threshold = calibrate(known, "image", slack=ENGINE_SLACK).threshold
    assert np.mean(scores - 2 * ENGINE_SLACK >= threshold) == pytest.approx(0.95, abs=1e-3)
