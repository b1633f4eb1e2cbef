"""The whole path in a minute, on the handwritten digits that scikit-learn ships."""

from pathlib import Path
from typing import Any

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


def run_demo(out: PathLike, force: bool, device: str) -> dict[str, Any]:
    with claim_folder(out, force, lambda path: (path / MARKER).is_file()) as output:
        return _run_in(output.path, device)


def _run_in(folder: Path, device: str) -> dict[str, Any]:
    write_whole(folder / MARKER, b"")
    write_digits(folder)
    model = train(folder / "known", folder / "model", recipe="demo", force=True, device=device)
    index = Index.build(
        folder / "new", folder / "digits.fv", model=model, force=True, device=device
    )
    figures = evaluate(index, folder / "test")
    return {
        "verdict": model.summary["verdict"],
        "index": str(index.path),
        "example": index.predict(folder / "test/seven/01.png").to_json(),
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
