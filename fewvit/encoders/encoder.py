"""An encoder's record: all that decides which vector a picture gets."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from fewvit.images.levels import Scale, scale_from_json
from fewvit.images.resizing import Preprocess
from fewvit.options import Size

MAIN, SECOND, TUNED = "main", "second", "tuned"


@dataclass(frozen=True)
class Encoder:
    name: str
    backbone: str
    revision: str | None  # On the hub.
    preprocess: Preprocess
    width: int = 0
    weight: float | None = None  # The length that its vectors are given, if any.
    base: str | None = None  # The encoder in whose graph it runs, so as to share early blocks.
    graph: str = ""  # Its SHA-256. Without one, it runs in torch.
    precision: str = "fp32"  # The least that it may run in. For bf16, the graph is fp32.
    reason: str = ""  # For the precision.

    @property
    def output(self) -> str:
        """What its graph calls its vector."""
        return self.name if self.base else "embedding"

    def with_levels(self, levels: Scale) -> Self:
        return replace(self, preprocess=replace(self.preprocess, levels=levels))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        size, fit, levels = map(stored["preprocess"].get, ("size", "fit", "levels"))
        preprocess = Preprocess(Size(*size), fit, scale_from_json(levels))
        return cls(**{**stored, "preprocess": preprocess})


def by_graph(encoders: Iterable[Encoder]) -> dict[str, list[Encoder]]:
    """Group the encoders that run together, under the name of the first."""
    groups: dict[str, list[Encoder]] = {}
    for encoder in encoders:
        groups.setdefault(encoder.base or encoder.name, []).append(encoder)
    return groups
