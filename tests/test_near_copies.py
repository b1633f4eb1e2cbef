"""Bursts count as one photo, and a fixed camera's frames as one frame."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

import fewvit
from helpers import TINY, picture


def scene(label, number):
    """A detailed picture in its class's colours."""
    rng = np.random.default_rng([ord(label), number])
    detail = Image.fromarray(rng.integers(256, size=(20, 20, 3), dtype="uint8")).resize((160, 160))
    return Image.blend(picture(label, number).resize((160, 160)), detail, 0.4)


def frame(shot, number, shake=0):
    """The same shot, with other noise and light, and moved by up to `shake` pixels."""
    rng = np.random.default_rng(number)
    left, top = rng.integers(shake + 1, size=2)
    pixels = np.asarray(shot.crop((left, top, left + 150, top + 150))) * rng.uniform(0.95, 1.05)
    return Image.fromarray((pixels + rng.normal(0, 3, pixels.shape)).clip(0, 255).astype("uint8"))


def bursts(shots, shake):
    """Return frames of so many shots in each class, with their labels and their shots."""
    return [
        (frame(scene(label, shot), 10 * shot + n, shake), label, f"{label}{shot}")
        for label in "abcd"
        for shot in range(shots)
        for n in range(7)
    ]


@pytest.mark.parametrize("shake", [0, 6])
def test_one_burst_in_each_class_gives_no_estimate_and_says_why(shake, tmp_path):
    index = fewvit.Index.build([row[:2] for row in bursts(1, shake)], tmp_path / "i.fv", **TINY)
    info = index.info()
    assert info["estimate"] is None and "24 of the 28 photos repeat" in info["why_no_estimate"]
    assert info["calibration"]["kind"] == "single"
    assert index.predict(scene("a", 9)).unknown is False
    for label in "abcd":
        index.add(label, [scene(label, number) for number in (1, 2, 3)])
    assert index.info()["estimate"]


def test_bursts_are_judged_as_if_their_groups_were_named(tmp_path):
    rows = ["file,label,group"]
    for number, (image, label, group) in enumerate(bursts(4, shake=6)):
        (tmp_path / "shop" / label).mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / f"shop/{label}/{number}.png")
        rows.append(f"shop/{label}/{number}.png,{label},{group}")
    found = fewvit.Index.build(tmp_path / "shop", tmp_path / "found.fv", **TINY).info()
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    named = fewvit.Index.build(tmp_path / "labels.csv", tmp_path / "named.fv", **TINY).info()
    assert found["estimate"] and found["estimate"] == named["estimate"]
    assert found["calibration"] == named["calibration"]


def test_repeats_across_named_groups_are_counted_as_photos(tmp_path):
    rows = ["file,label,group"]
    for number, (image, label, _) in enumerate(bursts(1, shake=0)):
        image.save(tmp_path / f"{number}.png")
        rows.append(f"{number}.png,{label},day {number % 7}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    info = fewvit.Index.build(tmp_path / "labels.csv", tmp_path / "i.fv", **TINY).info()
    assert "24 of the 28 photos repeat" in info["why_no_estimate"]


def test_bursts_of_real_photos_do_not_make_the_others_unknown(real_data, tmp_path):
    folders = sorted((real_data / "clothing/train").iterdir())[:4]
    files = {folder.name: sorted(folder.iterdir()) for folder in folders}
    shots = {
        k: [Image.open(f).convert("RGB").resize((160, 160)) for f in v] for k, v in files.items()
    }
    data = {k: [frame(s, n, 6) for s in own[:4] for n in range(5)] for k, own in shots.items()}
    index = fewvit.Index.build(data, tmp_path / "i.fv", recipe="fast")
    answers = list(index.predict_many([shot for own in shots.values() for shot in own[4:14]]))
    assert sum(answer.unknown for answer in answers) < len(answers) / 4


def test_a_fixed_camera_fills_one_place_in_the_inbox(index, monkeypatch):
    monkeypatch.setattr("fewvit.gallery.inbox.DOUBTFUL_BELOW", 2)
    monkeypatch.setattr("fewvit.gallery.inbox.INBOX_LIMIT", 3)
    still, visited = scene("w", 0), scene("w", 0)
    ImageDraw.Draw(visited).ellipse((60, 60, 76, 76), "red")
    frames = [frame(still, n) for n in range(30)] + [frame(visited, n) for n in range(5)]
    list(index.predict_many([*frames, scene("x", 0), frame(still, 99)], collect=True))
    assert sorted(seen for group in index.inbox() for seen in group["seen"]) == [1, 5, 31]
