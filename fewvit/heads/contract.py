"""The head contract: what a method may override."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from fewvit.errors import FewvitError
from fewvit.heads import calls
from fewvit.heads.memory import Memory, class_count, class_means
from fewvit.heads.records import Episode, Reading, Shape, Tokens


class Head(nn.Module):
    """A few-shot method. Override only what differs from nearest-class-mean.

    The keyword arguments of `__init__` are the head's options, and the docstring's first line is
    its summary. `suggests` holds the settings that it wants unless the user says otherwise.
    `transductive` says that `score` looks at its queries together. `formerly` holds the value of
    an option for files that were saved before it existed, where that is not its default.
    """

    suggests: ClassVar[Mapping[str, Any]] = {}
    formerly: ClassVar[Mapping[str, Any]] = {}
    transductive: bool = False

    def __init__(self) -> None:
        super().__init__()

    def setup(self, labels: Sequence[str], shape: Shape) -> None:
        """Make the layers that depend on the sorted training labels (none if untrained)."""

    def embed(self, tokens: Tokens) -> Tensor:
        """Return one vector an image: (images, width)."""
        return tokens.cls

    def prepare(self, embeddings: Tensor, labels: Tensor) -> None:
        """Keep statistics of the base classes in buffers. Called after training, or on `--base`."""

    def fit(self, embeddings: Tensor, labels: Tensor) -> Memory:
        """Learn from a support set. Labels run from 0, and every class has an image."""
        return Memory(class_means(embeddings, labels))

    def score(self, memory: Memory, queries: Tensor) -> Tensor:
        """Return logits: (queries, classes)."""
        return memory.logits(queries)

    def loss(self, episode: Episode) -> Tensor | Mapping[str, Tensor]:
        """Return the scalar that training minimises, or named terms to sum."""
        if not len(episode.support):
            raise FewvitError(
                f"The head {type(self).__name__} compares queries with a support set, and only "
                "-o sampling=episodes draws one. Use that, or a head with a `loss` for batches, "
                "such as metric or transfg."
            )
        memory = calls.fit(self, episode.support, episode.support_labels)
        logits = calls.score(self, memory, episode.query, class_count(episode.support_labels))
        return nn.functional.cross_entropy(logits, episode.query_labels)

    def decode(self, embeddings: Tensor) -> Reading | None:
        """Name images without a support set, if this head can."""
        return None

    def metrics(self, predicted: Sequence[str], actual: Sequence[str]) -> dict[str, Any]:
        """Return extra figures for `fewvit evaluate`, as JSON values."""
        return {}

    def regions(self, tokens: Tokens) -> dict[str, Tensor]:
        """Return titled (images, rows, columns) maps for `fewvit explain`. Booleans draw boxes."""
        return {}
