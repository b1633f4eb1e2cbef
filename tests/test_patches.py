"""The arithmetic of an inspection: tiles, coresets and limits."""

import numpy as np
import pytest
from scipy import stats

from fewvit.calibration.limits import limit_for
from fewvit.encoders.inspector import MOST_PATCHES, TILE, Inspector, directions_of, tiling
from fewvit.gallery.coreset import coreset


def test_tiles_cover_every_place_and_keep_it_from_their_inner_edges():
    for length in range(1, 400):
        tiles, sources = tiling(places := np.arange(length))
        assert tiles.shape[1] <= TILE and np.array_equal(tiles.ravel()[sources], places)
        within = (sources % tiles.shape[1])[2:-2]
        assert ((within >= 2) & (within < tiles.shape[1] - 2)).all()


@pytest.mark.parametrize(
    ("size", "grid"),
    [
        ((300, 300), (24, 24)),
        ((4096, 256), (256, 16)),
        ((2048, 1536), (73, 55)),
        ((6000, 4000), (98, 65)),
        ((1, 1), (24, 24)),
    ],
)
def test_the_grid_grows_with_the_photo_up_to_a_limit(size, grid):
    inspector = Inspector("", None, "fp32", "", patch=14)
    assert inspector.grid_for(size) == grid
    assert np.prod(inspector.grid_for((65_000, 3))) <= 2 * MOST_PATCHES


@pytest.mark.parametrize("seed", range(3))
def test_a_coreset_covers_about_as_well_as_the_papers_greedy_choice(seed):
    rng = np.random.default_rng(seed)
    centres = rng.normal(0, 30, (40, 16))[rng.zipf(1.5, 3000) % 40]
    codes = (centres + rng.normal(0, 8, centres.shape)).clip(-127, 127).astype(np.int8)
    between = 1 - directions_of(codes) @ directions_of(codes).T
    gaps = between[0]
    for _ in range(199):
        gaps = np.minimum(gaps, between[gaps.argmax()])
    rows, radius = coreset(codes, 200, 0.001)
    assert len(set(rows)) == 200 and radius == pytest.approx(between[rows].min(0).max(), abs=1e-5)
    assert radius < 1.15 * gaps.max()


@pytest.mark.parametrize("photos", [3, 10, 20, 60])
def test_the_limit_keeps_95_percent_of_later_parts(photos):
    truth, rng = stats.norm(0.4, 0.05), np.random.default_rng(photos)
    limits = [limit_for(truth.rvs(photos, random_state=rng), [], 0.95) for _ in range(400)]
    most = 0.975 if photos == 3 else 0.965  # Three may agree by chance, which it allows for.
    assert 0.935 < truth.cdf(limits).mean() < most


def test_one_odd_photo_does_not_loosen_the_limit():
    good = np.random.default_rng(0).normal(0.3, 0.02, 20).tolist()
    assert limit_for([*good, 0.9], [], 0.95) == pytest.approx(limit_for(good, [], 0.95))


@pytest.mark.parametrize("apart", [2, 3, 6])
def test_five_faulty_parts_lower_the_errors(apart):
    good, faulty = stats.norm(0.4, 0.05), stats.norm(0.4 + 0.05 * apart, 0.06)
    rng, errors, kept = np.random.default_rng(0), [], []
    for _ in range(100):
        goods, faults = good.rvs(20, random_state=rng), faulty.rvs(5, random_state=rng)
        limits = [limit_for(goods, given, 0.95) for given in ([], faults)]
        errors.append(good.sf(limits) + faulty.cdf(limits))
        kept.append(good.cdf(limits[1]))
    before, after = np.mean(errors, 0)
    assert after < before and np.mean(kept) > 0.89
