"""The enrolled photos' embeddings, as a head is fitted on them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from fewvit.arrays import unit


@dataclass(frozen=True)
class Pile:
    """Unlabelled photos, in no meaningful order."""

    vectors: np.ndarray  # (photos, width)
    hashes: list[str]
    centre: np.ndarray  # (width,)
    axes: np.ndarray  # (width, fewer): where these photos vary most

    def reduce(self, vectors: np.ndarray) -> np.ndarray:
        return (unit(vectors) - self.centre) @ self.axes

    def only(self, rows: np.ndarray) -> Self:
        hashes = np.array(self.hashes)[rows].tolist()
        return replace(self, vectors=self.vectors[rows], hashes=hashes)


@dataclass(frozen=True)
class Support:
    vectors: np.ndarray  # (photos, width)
    classes: np.ndarray  # (photos,), from 0
    hashes: list[str]
    views: np.ndarray | None = None  # Each photo's extra views: (photos, views, width)
    # Each class's name, from the text tower: (classes, width). Those with no photos come last.
    names: np.ndarray | None = None
    groups: list[str | None] | None = None  # Each photo's, if any has one.
    near_copies: int = 0  # How many photos were found to repeat another's shot.
    given_away: bool = False  # Whether their backgrounds alone tell the classes apart.
    pile: Pile | None = None

    @classmethod
    def of(cls, vectors: np.ndarray, classes: np.ndarray, hashes: list[str], **rest: Any) -> Self:
        """Take each photo's vector and then its views': (photos, 1 + views, width)."""
        views = vectors[:, 1:] if vectors.shape[1] > 1 else None
        return cls(vectors[:, 0], classes, hashes, views, **rest)

    @property
    def photographed(self) -> int:
        """How many classes have photos."""
        return int(self.classes.max(initial=-1)) + 1

    @property
    def class_count(self) -> int:
        return self.photographed if self.names is None else len(self.names)

    @cached_property
    def _by_class(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.classes, kind="stable")
        return order, np.append(0, np.bincount(self.classes).cumsum())

    def rows_of(self, number: int) -> np.ndarray:
        order, starts = self._by_class
        return order[starts[number] : starts[number + 1]]

    def vectors_of(self, number: int) -> np.ndarray:
        return self.vectors[self.rows_of(number)]

    def flattened(self) -> "Support":
        """Return what a head sees, in which every view is a photo of its own."""
        if self.views is None:
            return self
        _, count, width = self.views.shape
        vectors = np.concatenate([self.vectors, self.views.reshape(-1, width)])
        return Support(vectors, np.append(self.classes, self.classes.repeat(count)), [])

    @contextmanager
    def without(self, hidden: list[int]) -> Iterator["Support"]:
        """Yield the other photos. They are swapped to the front meanwhile, to spare a copy."""
        count = len(self.classes) - len(hidden)
        holes = sorted(row for row in hidden if row < count)
        fillers = sorted(set(range(count, len(self.classes))).difference(hidden))

        def swap() -> None:
            for array in (self.vectors, self.classes, self.views):
                if array is not None:
                    array[holes + fillers] = array[fillers + holes]

        swap()
        try:
            views = None if self.views is None else self.views[:count]
            photos = self.vectors[:count], self.classes[:count]
            yield Support(*photos, [], views, self.names, pile=self.pile)
        finally:
            swap()
