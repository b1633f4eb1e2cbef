"""The one interface of exact and compressed search."""

from collections.abc import Collection, Iterator, Mapping
from typing import Protocol

import numpy as np

from fewvit.heads.memory import Memory
from fewvit.heads.ranking import Ranking
from fewvit.index.storage.connection import LazyReader
from fewvit.index.storage.records import ClassRow


class Search(Protocol):
    """Search over one revision. It never changes, so any thread may use it."""

    memory: Memory  # Its map and metric. It may hold no references.

    def rankings(self, read: LazyReader, vectors: np.ndarray, classes: int) -> Iterator[Ranking]:
        """Score at least `classes` classes for each embedding, if there are so many.

        `read` opens the revision, for a search that does not hold all that it needs.
        """

    def classes(self, read: LazyReader, class_ids: Collection[int]) -> Mapping[int, ClassRow]:
        """Return at least these classes, by id."""
