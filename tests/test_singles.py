"""One photo per class: "unknown" and confidence with nothing to hold out."""

import numpy as np
import pytest

import fewvit
from fewvit.calibration.single import calibrate_on_singles, closest_cosines
from fewvit.heads.support import Support
from helpers import TINY, picture
from test_unlabelled import World


@pytest.mark.parametrize("classes", [3, 10, 60])
def test_later_photos_are_kept_and_another_domain_is_rejected(classes):
    for world in (World(seed, classes) for seed in range(5)):
        support = world.support(1)
        threshold = calibrate_on_singles(support, 1.0, 0.95).threshold
        known, strangers = (
            closest_cosines(each.photos(30)[0], support.vectors) >= threshold
            for each in (world, World(99))
        )
        assert known.mean() > 0.85 and not strangers.any()


def test_a_catalogue_says_unknown_but_gives_no_estimate(photos, later, tmp_path, caplog):
    index = fewvit.Index.build(photos, tmp_path / "i.fv", shots=1, **TINY)
    info, figures = index.info(), fewvit.evaluate(index, later)
    assert info["calibration"]["kind"] == "single" and info["estimate"] is None
    assert figures["known_kept"] > 0.85 and figures["calibration_error"] < 0.15
    assert "never says" not in caplog.text
    index.add("a", later / "a")
    assert index.info()["calibration"]["kind"] == "enrolled"


@pytest.mark.parametrize(("views", "kind"), [(0, "none"), (3, "single")])
def test_one_photo_in_all_needs_its_views(views, kind, tmp_path):
    how = TINY | {"extra_views": views, "inspect": False}
    index = fewvit.Index.build({"a": picture("a")}, tmp_path / "i.fv", **how)
    assert index.info()["calibration"]["kind"] == kind
    assert index.predict(picture("a")).unknown is (False if views else None)


def test_the_temperature_follows_the_heads_scale():
    support = World(0).support(1)
    small, large = (calibrate_on_singles(support, lead, 0.95) for lead in (1.0, 500.0))
    assert large.temperature == pytest.approx(500 * small.temperature)


def test_identical_embeddings_give_no_calibration():
    support = Support(np.eye(4, dtype="f4")[[0, 0, 0]], np.arange(3), [])
    assert calibrate_on_singles(support, 0.0, 0.95).kind == "none"
