"""Backgrounds that give the classes away."""

from itertools import islice

import numpy as np
import pytest
from PIL import Image, ImageDraw

import fewvit
from fewvit.calibration.backgrounds import are_given_away
from fewvit.heads.support import Support
from fewvit.images.decoding import THUMBNAIL, open_image, thumbnail
from fewvit_episodes.sampler import positions
from helpers import TINY

GROUNDS = {
    "colour": lambda n, x, y: np.broadcast_to([60 + 70 * n, 150, 200 - 60 * n], (64, 64, 3)),
    "grey": lambda n, x, y: np.full((64, 64, 3), 90 + 60 * n),
    "grain": lambda n, x, y: np.dstack([130 + 60 * np.sin([x, y, 0 * x][n] / 1.3)] * 3),
}


def photo(shape, ground, kind, seed):
    """With no `shape`, the ground is the thing itself."""
    rng = np.random.default_rng([shape or 0, ground, seed])
    pixels = GROUNDS[kind](ground, *np.mgrid[:64, :64] + rng.integers(9)) * rng.uniform(0.95, 1.05)
    image = Image.fromarray((pixels + rng.normal(0, 4, pixels.shape)).clip(0, 255).astype("uint8"))
    if shape:
        circle = (*rng.uniform(22, 42, 2), rng.uniform(11, 15))
        ImageDraw.Draw(image).regular_polygon(circle, shape, rng.uniform(0, 90), "darkred")
    return image


@pytest.mark.parametrize("kind", GROUNDS)
def test_the_build_says_so_and_mixing_the_backgrounds_mends_it(kind, tmp_path, caplog):
    shapes = (3, 4, 6)
    data = {s: [photo(s, own, kind, n) for n in range(5)] for own, s in enumerate(shapes)}
    index = fewvit.Index.build(data, tmp_path / "i.fv", **TINY)
    assert index.info()["estimate"] is None
    assert "backgrounds give the classes away" in index.info()["why_no_estimate"] in caplog.text
    for own, shape in enumerate(shapes):
        index.add(shape, [photo(shape, (own + 1 + n % 2) % 3, kind, n) for n in range(4)])
    assert index.info()["estimate"]


@pytest.mark.parametrize("kind", GROUNDS)
def test_a_surface_that_fills_the_frame_is_no_background(kind, tmp_path):
    data = {own: [photo(None, own, kind, n) for n in range(5)] for own in range(3)}
    info = fewvit.Index.build(data, tmp_path / "i.fv", **TINY).info()
    assert "background" not in (info["why_no_estimate"] or "")


@pytest.mark.parametrize(
    "name",
    [
        *(f"{domain}/train" for domain in ("coffee", "hands", "clothing", "grocery")),
        *(f"scenes/{kind}/train" for kind in ("cards", "cells", "chess", "aquarium")),
        *("grocery/train/novel", "solar/test", "omniglot/background/Greek"),
    ],
)
def test_no_real_set_sets_it_off(name, real_data):
    examples = fewvit.load_data(real_data / name).examples
    by_label = positions(example.label for example in examples).values()
    pictures = [
        [thumbnail(open_image(examples[row].image, THUMBNAIL)) for row in rows[:10]]
        for rows in islice(by_label, 40)
    ]
    for shots in (2, 3, 5, 10):
        classes = np.repeat(range(len(pictures)), [len(own[:shots]) for own in pictures])
        flat = [picture for own in pictures for picture in own[:shots]]
        assert not are_given_away(Support(np.empty(0), classes, []), flat.__getitem__)
