"""The head that fits an index's memory. It loads torch only if it has no fit on plain arrays."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from fewvit.errors import require_torch
from fewvit.heads.memory import Memory, Scoring, require_sound
from fewvit.heads.names import NamesAlone, weigh_names
from fewvit.heads.pile import soft_labels, with_stand_ins
from fewvit.heads.ranking import Gallery, lead_of
from fewvit.heads.records import Shape
from fewvit.heads.registry import HeadSpec
from fewvit.heads.support import Pile, Support


class Saved(NamedTuple):
    """A model or a head, as an index holds it."""

    description: dict[str, Any]
    weights: bytes  # Safetensors.


@dataclass
class Fitter:
    spec: HeadSpec
    labels: list[str]  # That it was trained on.
    shape: Shape
    weights: bytes

    @staticmethod
    def load(saved: Saved) -> "Fitter":
        record = saved.description
        spec, (rows, columns) = HeadSpec(**record["spec"]), record["shape"]["grid"]
        shape = Shape(record["shape"]["width"], (rows, columns))
        if (plain := Fitter(spec, record["labels"], shape, saved.weights)).array_fit:
            return plain
        require_torch(f"The head {spec.name}")
        from fewvit.heads.scoring import TorchFitter

        return TorchFitter(spec, record["labels"], shape, saved.weights)

    @cached_property
    def array_fit(self) -> Callable[..., Memory] | None:
        return self.spec.array_fit()

    def saved(self) -> Saved:
        record = {"spec": asdict(self.spec), "labels": self.labels, "shape": asdict(self.shape)}
        return Saved(record, self.weights)

    def fit(self, vectors: np.ndarray, classes: np.ndarray) -> Memory:
        assert self.array_fit
        state = safetensors.numpy.load(self.weights)
        memory = self.array_fit(vectors, classes, state, self.spec.options)
        require_sound(memory, int(classes.max()) + 1, vectors.shape[1])
        return memory

    def gallery(self, support: Support, ids: np.ndarray | None = None) -> tuple[Memory, Gallery]:
        """Fit on the photos, their views and any pile. The gallery adds what the names say."""
        ids = np.arange(support.class_count) if ids is None else ids
        if taught := self.labels_for_pile(support):
            return self._gallery(with_stand_ins(support, *taught), support, ids)
        return self._gallery(support.flattened(), support, ids)

    def labels_for_pile(self, support: Support) -> tuple[Pile, np.ndarray] | None:
        """Return the unlabelled photos of classes with photos, and their probabilities."""
        if not (pile := support.pile):
            return None
        _, first = self.gallery(replace(support, pile=None))
        logits = np.vstack([each.logits for each in first.rankings(pile.vectors, in_bulk=True)])
        rows = np.flatnonzero(logits.argmax(1) < support.photographed)
        if len(rows) < support.photographed:
            return None
        pile, logits = pile.only(rows), logits[rows, : support.photographed]
        return pile, soft_labels(support, pile, logits)

    def _gallery(self, flat: Support, support: Support, ids: np.ndarray) -> tuple[Memory, Gallery]:
        """The head sees only the `flat` embeddings."""
        with_photos, others = np.split(ids, [support.photographed])
        gallery = Gallery.without_photos(flat.vectors.shape[1])
        memory = gallery.memory
        if len(with_photos):
            memory = self.fit(flat.vectors, flat.classes)
            gallery = self._answering(memory, flat, with_photos)
        if support.names is not None:
            gallery.names = weigh_names(support, lead_of(gallery, support.flattened()))
        if len(others):
            lead = lead_of(gallery, support) or gallery.memory.scale
            gallery.names_alone = NamesAlone.of(support, others, lead)
        return memory, gallery

    def scoring(self, memory: Memory, support: Support) -> tuple[Scoring, bytes]:
        """Say what answers for this memory, and return the graph if it is one."""
        return "memory", b""

    def _answering(self, memory: Memory, support: Support, ids: np.ndarray) -> Gallery:
        return Gallery(memory, ids)
