"""Extra views of the enrolled photos."""

import dataclasses

import numpy as np
import pytest
import torch
from PIL import Image

import fewvit
from fewvit.calibration.folds import Exposure
from fewvit.calibration.holdout import hold_out
from fewvit.gallery import fitting
from fewvit.heads.support import Support
from fewvit.images.views import USUAL_VIEWS, VIEWS, views_of
from fewvit.networks.pairing import pair
from helpers import TINY, picture, probabilities

DATA = {label: [picture(label, number) for number in range(3)] for label in "abcd"}


@pytest.mark.parametrize("size", [(1, 1), (1, 900), (40_000, 2), (3000, 2000)])
def test_any_picture_has_views(size):
    views = views_of(Image.new("RGB", size, "red"), USUAL_VIEWS, at_least=448)
    assert [view.getpixel((0, 0)) for view in views] == [(255, 0, 0)] * USUAL_VIEWS


def test_no_view_swaps_left_and_right_or_a_colour():
    half = np.zeros((60, 90, 3), np.uint8)
    half[:, :45, 0] = 255
    for view in views_of(Image.fromarray(half), USUAL_VIEWS, at_least=448):
        left, right = np.array_split(np.asarray(view), 2, axis=1)
        assert left[..., 0].mean() > 220 > 35 > right.mean() and not left[..., 1:].any()


def test_the_head_is_fitted_on_photos_and_views_alike(later, tmp_path):
    index = fewvit.Index.build(DATA, tmp_path / "i.fv", head="protonet", extra_views=3, **TINY)
    model, _ = pair(None, "protonet", TINY, "cpu")
    shown = [view for images in DATA.values() for i in images for view in (i, *views_of(i, 3, 32))]
    support, queries = (torch.tensor(model.embed(images)) for images in (shown, later))
    with torch.no_grad():
        logits = model.head.fit(support, torch.arange(4).repeat_interleave(12)).logits(queries)
    expected = (logits / index.info()["calibration"]["temperature"]).softmax(1)
    np.testing.assert_allclose(probabilities(index, later), expected, atol=5e-3)
    assert index.info()["images"] == 12


@pytest.mark.parametrize("batch", [2, 9])
def test_batches_and_the_cache_keep_each_photos_views_with_it(batch):
    ensemble = pair(None, None, TINY, "cpu")[0].ensemble().with_views(2)

    def in_batches_of(size):
        engine = dataclasses.replace(ensemble.engines["main"], batch=size)
        return dataclasses.replace(ensemble, engines={"main": engine})

    alone = list(in_batches_of(1).embed(DATA["a"], keep=False))
    for _ in range(2):
        for first, second in zip(alone, in_batches_of(batch).embed(DATA["a"]), strict=True):
            np.testing.assert_allclose(first.vectors, second.vectors, atol=1e-5)


def test_a_held_out_photo_takes_its_views_with_it():
    _, fitter = pair(None, "matching", TINY, "cpu")
    vectors, classes = np.eye(32, dtype="float32")[:12], np.arange(12) // 6
    views = vectors[:, None].repeat(2, axis=1)
    for run in hold_out(
        fitter, Support(vectors, classes, list("abcdefghijkl"), views), Exposure()
    ).runs:
        assert max(held.outcome.familiarity["similarity"] for held in run.values()) < 0.5
    assert np.array_equal(views[:, 1], vectors)


@pytest.mark.parametrize(("head", "compressed"), [("protonet", True), ("matching", False)])
def test_edits_of_a_large_index_use_the_views(head, compressed, later, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "LARGE", 2)
    how = TINY | {"head": head, "extra_views": 2}
    index = fewvit.Index.build(DATA | {"a": DATA["a"][:1]}, tmp_path / "i.fv", **how)
    index.add("a", DATA["a"])
    fresh = fewvit.Index.build(DATA, tmp_path / "fresh.fv", **how)
    assert index.info()["approximate"] == compressed

    def gaps(source):
        logs = np.log(probabilities(source, later))
        return (logs[:, :1] - logs) / np.abs(logs[:, :1] - logs).mean()

    np.testing.assert_allclose(gaps(index), gaps(fresh), atol=1e-3)


@pytest.mark.parametrize("size", [(1, 1), (1, 900), (40_000, 2), (3000, 2000)])
def test_any_picture_has_turned_views_of_a_bounded_size(size):
    views = views_of(Image.new("RGB", size, "red"), len(VIEWS), at_least=448)[USUAL_VIEWS:]
    assert len(views) == 4 and all(0 < max(view.size) < 1500 for view in views)


def test_any_angle_answers_alike_at_each_quarter_turn(tmp_path):
    index = fewvit.Index.build(DATA, tmp_path / "i.fv", keep_photos=True, **TINY)

    def spread():
        upright = picture("a").resize((16, 16))
        return np.ptp(probabilities(index, [upright.rotate(90 * n) for n in range(4)]), 0).max()

    assert spread() > 0.1
    index.rebuild(any_angle=True)
    index.rebuild()
    index.add("e", picture("e"))
    assert spread() < 1e-3 and index.info()["any_angle"]
    index.rebuild(any_angle=False)
    assert spread() > 0.1 and not index.info()["any_angle"]


def test_any_angle_takes_the_mean_over_the_quarter_turns(tmp_path):
    plain, turning = (
        fewvit.Index.build(DATA, tmp_path / f"{flag}.fv", any_angle=flag, precision="fp32", **TINY)
        for flag in (False, True)
    )
    image = picture("a").resize((16, 16))
    expected = plain.embed([image.rotate(90 * n) for n in range(4)]).mean(0)
    np.testing.assert_allclose(turning.embed(image)[0], expected, atol=1e-5)


def test_any_angle_refuses_what_it_cannot_turn(tmp_path):
    for how, why in (({"size": "16x32"}, "square"), ({"extra_views": 0}, "all the extra views")):
        with pytest.raises(fewvit.FewvitError, match=why):
            fewvit.Index.build(DATA, tmp_path / "i.fv", any_angle=True, **TINY | how)
