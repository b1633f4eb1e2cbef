import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

import fewvit
from fewvit.images.resizing import Preprocess
from fewvit.settings import Settings
from fewvit.training.augment import without_harm
from fewvit.training.photos import decode
from helpers import TINY, load_examples

ARROW = np.array([(-9, -2), (1, -2), (1, -7), (9, 0), (1, 7), (1, 2), (-9, 2)])
WILD = Settings.parse({"size": 32, "recolor": 0.5})


def arrows(colour=(40, 40, 40), seed=0, turn=None):
    rng = np.random.default_rng(seed)
    for _ in range(8):
        image = Image.new("RGB", (32, 32), "white")
        corners = (ARROW + 16 + rng.integers(-4, 5, 2)).ravel().tolist()
        ImageDraw.Draw(image).polygon(corners, tuple(np.add(colour, rng.integers(-9, 9)).tolist()))
        yield turn(image) if turn else image


def tiles(colour, seed):
    rng = np.random.default_rng(seed)
    for _ in range(8):
        pixels = np.add(colour, rng.normal(0, 6)) + rng.normal(0, 9, (32, 32, 3))
        yield Image.fromarray(pixels.clip(0, 255).astype("uint8"))


def turned_off(data, settings=WILD):
    photos = decode(load_examples(data), [], Preprocess(settings.size, settings.fit), None)
    safe = without_harm(settings, (), photos, photos.own)
    return {name for name, value in vars(settings).items() if getattr(safe, name) != value}


@pytest.mark.parametrize(
    ("first", "second", "harmful"),
    [
        (arrows(), arrows(seed=1, turn=ImageOps.mirror), {"mirror", "recolor"}),  # Negatives too.
        (arrows(), arrows(seed=1, turn=lambda image: image.rotate(90)), set()),
        (arrows((200, 30, 30)), arrows((30, 200, 30), seed=1), {"recolor"}),
        (tiles((200, 180, 160), 0), tiles((160, 144, 128), 1), {"jitter"}),
    ],
)
def test_only_what_merges_two_classes_is_turned_off(first, second, harmful):
    assert turned_off({"a": list(first), "b": list(second)}) == harmful


def test_training_turns_it_off_unless_the_user_asked_for_it(caplog):
    data = {"right": list(arrows()), "left": list(arrows(seed=1, turn=ImageOps.mirror))}
    assert not fewvit.train(data, episodes=1, **TINY).settings.mirror
    assert "Turning mirror off" in caplog.text and "'left'" in caplog.text
    assert fewvit.train(data, episodes=1, mirror=True, **TINY).settings.mirror
    assert "Give -o mirror=false" in caplog.text


@pytest.mark.parametrize("part", ["grocery/train", "coffee/train", "hands/train", "clothing/train"])
@pytest.mark.parametrize("shots", [5, 10])
def test_ordinary_photos_keep_their_augmentation(part, shots, real_data):
    folders = {photo.parent for photo in (real_data / part).rglob("01.*")}
    data = {folder.name: sorted(folder.iterdir())[:shots] for folder in folders}
    assert len(data) >= 5 and not turned_off(data, Settings())
