"""The images of a comparison, as each entry embeds them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fewvit.data.example import Example, caption_of
from fewvit.data.images import short
from fewvit.errors import FewvitError, listing, plural
from fewvit.models.model import Model, embedder_of
from fewvit.runtime.embedding import embed, hashed, labelled, vectors_of
from fewvit.tools.overlap import shared_labels


@dataclass
class Field:
    """Readable images. Which those are does not depend on any model."""

    examples: list[Example]
    hashes: list[str]
    _last: tuple[str, Tensor] | None = None  # Rivals often embed alike, and follow each other.

    @classmethod
    def of(cls, examples: Sequence[Example], strict: bool) -> "Field":
        results = list(hashed([example.image for example in examples], decode=True))
        hashes = [result.hash for result in labelled(examples, results, strict)]
        return cls([e for e, r in zip(examples, results, strict=True) if not r.error], hashes)

    @property
    def labels(self) -> list[str]:
        return [example.label for example in self.examples]

    def embedded_by(self, model: Model) -> Tensor:
        """The result may serve the next caller too, so it must not be changed."""
        embedder = embedder_of(model)
        if self._last is None or self._last[0] != embedder.spec.key:
            results = list(embed(embedder, [example.image for example in self.examples]))
            for example, result in zip(self.examples, results, strict=True):
                if result.error:
                    name = caption_of(example.image) or "an image"
                    raise FewvitError(
                        f"Cannot evaluate {model.spec.name} on {name}: {result.error}."
                    )
            self._last = embedder.spec.key, torch.from_numpy(vectors_of(results))
        return self._last[1]

    def overlap(self, subject: str, labels: Sequence[str], hashes: Sequence[str]) -> Iterator[str]:
        """Say which of these classes and images something else has seen, given its short hashes."""
        if classes := shared_labels(self.labels, labels):
            yield (
                f"{subject} {plural(len(classes), 'class')} of these, so they are not new: "
                f"{listing(classes, 5)}."
            )
        if images := set(map(short, self.hashes)).intersection(hashes):
            yield f"{subject} {plural(len(images), 'image')} of these, which inflates the figures."
