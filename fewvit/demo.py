"""The whole path in a minute, on the handwritten digits that scikit-learn ships."""

import csv
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fewvit.evaluation.evaluate import evaluate
from fewvit.files import PathLike, write_whole
from fewvit.index import Index
from fewvit.outputs import claim_folder
from fewvit.training.train import train

MARKER = ".fewvit-demo"
NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
KNOWN_CLASSES = 6
KNOWN_IMAGES, SHOTS, TEST_IMAGES = 100, 10, 50
SCENES, STEPS = {"train": 10, "test": 3}, 120
PLACE, COLUMNS, ROWS = 80, 6, 4  # A scene has so many places of so many pixels, each for one digit.


def run_demo(out: PathLike, force: bool, device: str) -> dict[str, Any]:
    with claim_folder(out, force, lambda path: (path / MARKER).is_file()) as output:
        return _run_in(output.path, device)


def _run_in(folder: Path, device: str) -> dict[str, Any]:
    write_whole(folder / MARKER, b"")
    write_digits(folder)
    write_scenes(folder / "scenes")
    model = train(folder / "known", folder / "model", recipe="demo", force=True, device=device)
    index = Index.build(
        folder / "new", folder / "digits.fv", model=model, force=True, device=device
    )
    figures = evaluate(index, folder / "test")
    how: dict[str, Any] = {"model": model, "force": True, "device": device}
    finding = Index.build(folder / "scenes/train", folder / "scenes.fv", finder_steps=STEPS, **how)
    return {
        "verdict": model.summary["verdict"],
        "index": str(index.path),
        "example": index.predict(folder / "test/seven/01.png").to_json(),
        "scenes_index": str(finding.path),
        "scene": finding.detect(folder / "scenes/test/01.png").to_json(),
        **{key: figures[key] for key in ("images", "accuracy", "interval")},
    }


def write_digits(folder: Path) -> None:
    """Write known/ (0 to 5) to train on, and new/ and test/ (6 to 9) to enrol and to name."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    for digit, name in enumerate(NAMES):
        images = (255 - digits.images[digits.target == digit] * 255 / 16).astype("uint8")
        if digit < KNOWN_CLASSES:
            parts = {"known": images[:KNOWN_IMAGES]}
        else:
            parts = {"new": images[: SHOTS * 10 : 10], "test": images[-TEST_IMAGES:]}
        for part, chosen in parts.items():
            (folder / part / name).mkdir(parents=True, exist_ok=True)
            for number, image in enumerate(chosen, 1):
                picture = Image.fromarray(image).resize((32, 32), Image.Resampling.BICUBIC)
                picture.save(folder / part / name / f"{number:02}.png")


def write_scenes(folder: Path) -> None:
    """Write train/ and test/: sheets with some of the digits 6 to 9, and a table of their boxes."""
    from sklearn.datasets import load_digits

    digits, rng = load_digits(), np.random.default_rng(0)
    unused = list(rng.permutation(np.flatnonzero(digits.target >= KNOWN_CLASSES)))
    for part, count in SCENES.items():
        (folder / part).mkdir(parents=True, exist_ok=True)
        rows: list[tuple[object, ...]] = [("filename", "label", "xmin", "ymin", "xmax", "ymax")]
        for name in (f"{number:02}.png" for number in range(1, count + 1)):
            sheet = Image.new("L", (COLUMNS * PLACE, ROWS * PLACE), "white")
            for place in rng.choice(COLUMNS * ROWS, rng.integers(7, 13), replace=False):
                chosen, side = unused.pop(), int(rng.integers(44, 64))
                left, top = PLACE * np.array(divmod(place, ROWS)) + rng.integers(
                    PLACE - side, size=2
                )
                digit = Image.fromarray((255 - digits.images[chosen] * 255 / 16).astype("uint8"))
                sheet.paste(digit.resize((side, side), Image.Resampling.BICUBIC), (left, top))
                rows.append(
                    (name, NAMES[digits.target[chosen]], left, top, left + side, top + side)
                )
            sheet.save(folder / part / name)
        with (folder / part / "labels.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)
