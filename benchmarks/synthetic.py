"""Indexes of made-up embeddings, in this checkout or in the first release.

The model only makes the file whole: the vectors stand in for its embeddings.
"""

from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import fewvit
from fewvit.building.build import write_index
from fewvit.datasets.examples import Example
from fewvit.encoders.embedding import Embedded

WIDTH = 384
SMALL_MODEL = {"backbone": "scratch-vit", "width": WIDTH, "depth": 1}
FIRST_RELEASE = find_spec("fewvit.index.view") is not None

Answerer = Callable[[Sequence[np.ndarray]], list[fewvit.Prediction]]


def photo(label: str, centre: np.ndarray, rng: np.random.Generator, noise: float = 0.5) -> Embedded:
    vector = centre + noise * rng.standard_normal(WIDTH, np.float32)
    return Embedded(None, rng.bytes(32).hex(), vector, label=label)


def write(
    path: Path, photos: Iterable[Embedded], real: Sequence[Path] = (), thumbnails: bool = False
) -> None:
    """Given `real` photos, the model is the default one, at the precision that they allow."""
    path.unlink(missing_ok=True)
    samples, options = [Example(image, "") for image in real], {} if real else SMALL_MODEL
    precision = "auto" if real else "fp32"
    output: Any = path
    arguments: list[Any] = [None, precision, "cpu", options]
    if not FIRST_RELEASE:
        output = import_module("fewvit.outputs").Output(path, False, bool)
        arguments = [
            import_module("fewvit.building.recipe").Choices(None, options),
            precision,
            "cpu",
        ]
    home = "fewvit.building.build" if FIRST_RELEASE else "fewvit.building.recogniser"
    prepared = import_module(home).prepare(samples, None, *arguments)
    write_index(output, photos, prepared, thumbnails=thumbnails)


def answerer(path: Path) -> Answerer:
    """Return what `predict_many` does with embeddings, once it has them."""
    index: Any = fewvit.Index(path, device="cpu")

    def one_by_one(vectors: Sequence[np.ndarray]) -> list[fewvit.Prediction]:
        return [index._view.judge(Embedded(None, vector=vector), 5)[0] for vector in vectors]

    def as_a_batch(vectors: Sequence[np.ndarray]) -> list[fewvit.Prediction]:
        snapshot = index._live.snapshot()
        images = [Embedded(None, vector=v, build=snapshot.manifest.build.id) for v in vectors]
        return [answer.prediction for answer in snapshot.answers(images, 5)]

    return one_by_one if FIRST_RELEASE else as_a_batch
