"""Finding a query's best classes: among all the references, or among those that codes propose."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from fewvit.answering.codes import Codes, Estimates, could_miss
from fewvit.answering.fine_codes import FineCodes
from fewvit.arrays import squared_lengths
from fewvit.encoders.onnx_runtime import score_runner
from fewvit.heads.fitter import Fitter
from fewvit.heads.ranking import Gallery, Ranking, locate, logits_at, searchable
from fewvit.store.connection import LazyReader
from fewvit.store.memories import gallery_of, read_gallery, read_template, read_whole_memory
from fewvit.store.reader import Reader
from fewvit.store.schema import ClassRow, from_blobs

if TYPE_CHECKING:
    from fewvit.heads.scoring import Scorer

CANDIDATES = 50
MOST_CANDIDATES = 6250  # A stranger has no clear best class, and would go on to the end.


class ExactSearch:
    """Search over one revision. It never changes, so any thread may use it."""

    def __init__(self, gallery: Gallery, classes: Mapping[int, ClassRow]) -> None:
        self.gallery, self.memory, self._classes = gallery, gallery.memory, classes

    def rankings(self, read: LazyReader, vectors: np.ndarray, classes: int) -> Iterator[Ranking]:
        return self.gallery.rankings(vectors)

    def classes(self, read: LazyReader, class_ids: Collection[int]) -> Mapping[int, ClassRow]:
        return self._classes


class StoredCodes:
    """One fit's codes. The fine ones are read when a query first needs them."""

    def __init__(self, reader: Reader) -> None:
        self.coarse = Codes.from_bytes(reader.blob("codes"))
        self._fine: FineCodes | None = None
        self._loading = threading.Lock()

    def proposals(
        self, reader: Reader, query: np.ndarray, count: int
    ) -> Iterator[tuple[int, Estimates]]:
        """Yield ever larger numbers of rows to read, with estimates for at least so many."""
        yield count, self.coarse.search(query, count)
        if count < MOST_CANDIDATES and (fine := self._fine_codes(reader)):
            pool = fine.estimate(query, self.coarse.search(query, MOST_CANDIDATES).rows)
            while count < MOST_CANDIDATES:
                yield (count := min(3 * count, MOST_CANDIDATES)), pool
        while True:
            yield (count := 5 * count), self.coarse.search(query, count)

    def _fine_codes(self, reader: Reader) -> FineCodes | None:
        """An index of format 2 has none, until it is fitted again."""
        with self._loading:
            if self._fine is None and (data := reader.blob("fine codes")):
                self._fine = FineCodes.from_bytes(data)
            return self._fine


class CompressedSearch:
    """It scores at least so many `classes`, and `read`s their rows as it needs them."""

    def __init__(self, reader: Reader, previous: ExactSearch | CompressedSearch | None) -> None:
        """Edits leave the codes alone, so those of a `previous` revision may still serve."""
        fit = reader.manifest.fit
        assert fit
        self.memory, self._fit = read_template(reader), fit
        if isinstance(previous, CompressedSearch) and previous._fit.id == fit.id:
            self._codes: StoredCodes = previous._codes
        else:
            self._codes = StoredCodes(reader)
        # References added since the codes were made are searched exactly.
        late = reader.references_from(len(self._codes.coarse))
        self._late_ids = np.array([reference.id for reference in late], dtype=int)
        self._late = searchable(self.memory, from_blobs((r.vector for r in late), fit.width))
        self._late_squares = squared_lengths(self._late)

    def rankings(self, read: LazyReader, vectors: np.ndarray, classes: int) -> Iterator[Ranking]:
        for row, query in enumerate(locate(self.memory, vectors)):
            rows = slice(row, row + 1)
            gallery, others = self._candidates(read(), query, classes)
            (ranking,) = gallery.rankings(vectors[rows])
            yield replace(ranking, rows=rows, unscored=logits_at(self.memory, others)[None])

    def classes(self, read: LazyReader, class_ids: Collection[int]) -> Mapping[int, ClassRow]:
        return {row.id: row for row in read().classes_numbered(class_ids)}

    def _candidates(
        self, reader: Reader, query: np.ndarray, classes: int
    ) -> tuple[Gallery, np.ndarray]:
        """Take more and more candidates, until the best class is unlikely to be left out.

        Also return the squared distances that were only estimated.
        """
        closest_late = np.argsort(self._late_squares - 2 * self._late @ query)[:CANDIDATES]
        late = self._late_ids[closest_late].tolist()
        for count, pool in self._codes.proposals(reader, query, max(CANDIDATES, classes)):
            estimates = pool.closest(count).by_row()
            # A retired reference keeps its code, but drops out here.
            references = reader.references_numbered([*estimates, *late])
            proposed = sum(reference.id in estimates for reference in references)
            exhausted = count >= len(self._codes.coarse)
            if not exhausted and proposed < CANDIDATES // 2:
                continue
            if self._fit.rule == "each":
                owners = {r.class_id for r in references if r.class_id}
                references = reader.references_of(reader.classes_numbered(owners))
            gallery, ids = gallery_of(self.memory, references), [r.id for r in references]
            if exhausted:
                break
            offsets = searchable(self.memory, gallery.memory.references) - query
            exact = dict(zip(ids, squared_lengths(offsets).tolist(), strict=True))
            settled = count >= MOST_CANDIDATES or not could_miss(estimates, exact)
            if settled and len(gallery.ids) >= classes:
                break
        return gallery, pool.distances[count:][~np.isin(pool.rows[count:], ids)]


def read_scoring_gallery(reader: Reader) -> tuple[Gallery, dict[int, ClassRow]]:
    gallery, classes = read_gallery(reader)
    if reader.manifest.scoring == "graph":
        gallery.score = score_runner(reader.blob("score"))
    elif reader.manifest.scoring == "torch":
        scorer = stored_scorer(reader)
        gallery.score = lambda vectors: scorer().each_alone(vectors)
    return gallery, classes


def stored_scorer(reader: Reader) -> Callable[[], Scorer]:
    """Read now, and import torch and the head only when asked, after the file is let go."""
    head, classes = reader.saved("head"), reader.count("classes")
    memory = read_whole_memory(reader)

    @cache
    def make() -> Scorer:
        fitter = Fitter.load(head)
        from fewvit.heads.scoring import Scorer, TorchFitter

        assert isinstance(fitter, TorchFitter)
        return Scorer(fitter.head, memory, classes)

    return make
