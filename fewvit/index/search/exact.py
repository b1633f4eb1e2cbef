"""Search that holds every reference, and scores every class."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from fewvit.heads.ranking import Gallery, Ranking
from fewvit.index.storage.connection import LazyReader
from fewvit.index.storage.records import ClassRow


class ExactSearch:
    def __init__(self, gallery: Gallery, classes: Mapping[int, ClassRow]) -> None:
        self.gallery, self.memory, self._classes = gallery, gallery.memory, classes

    def rankings(self, read: LazyReader, vectors: np.ndarray, classes: int) -> Iterator[Ranking]:
        return self.gallery.rankings(vectors)

    def classes(self, read: LazyReader, class_ids: Collection[int]) -> Mapping[int, ClassRow]:
        return self._classes
