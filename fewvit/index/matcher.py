"""Queries against the stored memory: exactly, or through compressed candidates."""

import numpy as np

from fewvit.heads.memory import project
from fewvit.heads.ranking import Match, searchable
from fewvit.index import records
from fewvit.index.records import IN_LIST, ROWS
from fewvit.index.search import Compressed, could_miss, nearest
from fewvit.index.store import Store, from_blobs

CANDIDATES = 50
MOST_CANDIDATES = 6250  # A stranger has no clear best class, and would go on to the end.
FOUND = f"{ROWS} WHERE refs.id {IN_LIST}"
CLASSMATES = f"{ROWS} WHERE class IN (SELECT class FROM refs WHERE id {IN_LIST})"


class Matcher:
    """What one revision of an index keeps in memory."""

    def __init__(self, store: Store, previous: "Matcher | None" = None) -> None:
        self.template = records.read_template(store)
        self.search = store.get("search")
        self._gallery = self._compressed = None
        if not self.search["approximate"]:
            self._gallery = records.whole_gallery(store, self.template)
            return
        if previous and previous._compressed and previous.search["fit"] == self.search["fit"]:
            self._compressed = previous._compressed
        else:
            self._compressed = Compressed.from_bytes(store.blob("codes"))
        # References added since the codes were made are searched exactly.
        late = store.run(
            "SELECT id, vector FROM refs WHERE id >= ?", len(self._compressed)
        ).fetchall()
        self._late_ids = np.array([row[0] for row in late], dtype=int)
        vectors = from_blobs((row[1] for row in late), self.template.references.shape[1])
        self._late = searchable(self.template, vectors)

    def match(self, store: Store, vector: np.ndarray, classes: int = 1) -> Match:
        """Score at least `classes` classes, if there are so many."""
        if self._gallery:
            return self._gallery.match(vector)
        assert self._compressed
        query = searchable(self.template, project(self.template, vector))
        late = self._late_ids[nearest(query, self._late, CANDIDATES)] if len(self._late) else []
        select = FOUND if self.search["rule"] == "mean" else CLASSMATES
        count = max(CANDIDATES, classes)
        while True:
            estimates = self._compressed.search(query, count)
            # A removed reference keeps its code but has no row, so it drops out here.
            rows = store.run(select, records.as_list([*estimates, *late])).fetchall()
            if count >= len(self._compressed):
                return records.gallery_of(self.template, rows).match(vector)
            ids = [row[-1] for row in rows]
            if len(estimates.keys() & ids) >= CANDIDATES // 2:
                gallery = records.gallery_of(self.template, rows)
                exact = dict(zip(ids, gallery.distances(query).tolist(), strict=True))
                settled = count >= MOST_CANDIDATES or not could_miss(estimates, exact)
                if settled and len(gallery.ids) >= classes:
                    return gallery.match(vector)
            count *= 5
