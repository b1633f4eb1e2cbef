"""Search that holds every reference, and scores every class."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from fewvit.heads.ranking import Ranking
from fewvit.index.storage.connection import LazyReader
from fewvit.index.storage.memories import read_gallery
from fewvit.index.storage.reader import Reader
from fewvit.index.storage.records import ClassRow


class ExactSearch:
    def __init__(self, reader: Reader) -> None:
        self._gallery, self._classes = read_gallery(reader)
        self.memory = self._gallery.memory

    def rankings(self, read: LazyReader, vectors: np.ndarray, classes: int) -> Iterator[Ranking]:
        return self._gallery.rankings(vectors)

    def classes(self, read: LazyReader, class_ids: Collection[int]) -> Mapping[int, ClassRow]:
        return self._classes
