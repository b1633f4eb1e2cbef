"""What turns pixels into vectors, and the record that tells one embedder from another."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property

import numpy as np

from fewvit.encoders.cache import digest
from fewvit.images.resizing import Preprocess

DECODER_VERSION = 2  # Raise it when the same file would give other pixels.


@dataclass(frozen=True)
class EmbedderSpec:
    """All that decides an image's vector. A field that is added here joins the key by itself."""

    weights: str  # A hash of the graph, or the torch model's fingerprint.
    preprocess: Preprocess
    precision: str
    runtime: str  # "onnx", or the kind of device that torch runs on.
    decoder: int = DECODER_VERSION
    extra_views: int = 0  # Embedded beside each image, for enrolling it.

    @cached_property
    def key(self) -> str:
        return digest(asdict(self))


@dataclass(frozen=True)
class Shortcut:
    """Each vector starts as another embedder's does. If that is cached, `run` gives the rest."""

    key: str  # Of the other's spec.
    run: Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Embedder:
    """`run` takes (images, height, width, 3) bytes and returns (images, width) floats.

    With `batch` 1, every decoding thread runs its own image, and no image can affect another.
    """

    run: Callable[[np.ndarray], np.ndarray]
    spec: EmbedderSpec
    batch: int = 1
    build: str = ""  # The id of the index build whose vectors it makes, if any.
    shortcut: Shortcut | None = None

    def with_views(self, count: int) -> "Embedder":
        return replace(self, spec=replace(self.spec, extra_views=count))
