"""The vectors of class names, for an edit of an index with `--names`."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from fewvit.answering.snapshot import rebuilt
from fewvit.errors import FewvitError
from fewvit.store.connection import reading
from fewvit.store.reader import Reader
from fewvit.store.schema import ClassRow, to_blob

SAME_TOWER = 0.999  # The least cosine between a name's vector then and now.


def name_of(row: ClassRow) -> str:
    """Return the words that stand for a class."""
    return row.mapping.get("description", row.label)


class Namer:
    """The vectors of names, as a class's row holds them. They are empty without `--names`."""

    def __init__(self, path: Path, labels: Iterable[str] = (), names: Iterable[str] = ()) -> None:
        """Embed the `names` now, and those of the `labels` that no class has yet."""
        self._path = path
        self._vectors: dict[str, bytes] = {}
        with reading(path) as reader:
            self._build = reader.manifest.build
            if not self._build.text_tower:
                return
            wanted = {*names, *(label for label in labels if not reader.class_named(label))}
            self._witnesses = list(islice(reader.classes(), 1)) or reader.name_only_classes()[:1]
        if wanted:
            self._embed(sorted(wanted))

    def vector(self, reader: Reader, name: str) -> bytes:
        if reader.manifest.build.id != self._build.id:
            raise rebuilt(self._path)
        if not self._build.text_tower:
            return b""
        if name not in self._vectors:  # Another edit came first.
            self._embed([name])
        return self._vectors[name]

    def named(self, reader: Reader, old: ClassRow, new: ClassRow) -> ClassRow:
        """Return the `new` row of a class, with the vector that goes with it."""
        if name_of(new) == name_of(old):
            return new
        return new._replace(name_vector=self.vector(reader, name_of(new)))

    def _embed(self, names: Sequence[str]) -> None:
        """An enrolled name goes along, to show that the tower is the same."""
        from fewvit.encoders.text import embed_names

        tower, revision = self._build.text_tower, self._build.encoders[0].revision
        assert tower
        vectors = embed_names(tower, revision, [*names, *map(name_of, self._witnesses)])
        for row in self._witnesses:
            then = np.frombuffer(row.name_vector, "<f4")[: vectors.shape[1]]
            if len(then) != vectors.shape[1] or vectors[-1] @ then < SAME_TOWER:
                raise FewvitError(
                    f"The text tower of {tower} has changed since {self._path} was built. Restore "
                    "it, or build the index again."
                )
        self._vectors.update(zip(names, map(to_blob, vectors), strict=False))
