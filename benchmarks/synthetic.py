"""Indexes of made-up embeddings. The model only makes the file whole."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

import fewvit
from fewvit.building.build import write_index
from fewvit.building.recipe import resolve
from fewvit.building.recogniser import Recogniser
from fewvit.encoders.ensemble import Embedded
from fewvit.outputs import Output

WIDTH = 384


def photo(label: str, centre: np.ndarray, rng: np.random.Generator, noise: float = 0.5) -> Embedded:
    vectors = centre + noise * rng.standard_normal((1, len(centre)), np.float32)
    return Embedded(None, rng.bytes(32).hex(), vectors, label=label)


def recogniser(head: str | None = None) -> Recogniser:
    return Recogniser(
        resolve(None, None, head, "fp32", backbone="scratch-vit", width=WIDTH, depth=1)
    )


def write(
    path: Path, photos: Iterable[Embedded], thumbnails: bool = False, head: str | None = None
) -> None:
    path.unlink(missing_ok=True)
    write_index(Output(path, False, bool), photos, recogniser(head), thumbnails)


def answerer(path: Path) -> Callable[[np.ndarray], fewvit.Prediction]:
    """Return what `predict` does with an image's vectors, once it has them."""
    live = fewvit.Index(path)._live

    def answer(vectors: np.ndarray) -> fewvit.Prediction:
        snapshot = live.snapshot()
        image = Embedded(None, vectors=vectors, build=snapshot.manifest.build.id)
        return snapshot.answers([image], 5)[0].prediction

    return answer
