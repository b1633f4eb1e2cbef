"""An index's memory, with the head's own `score` where that answers."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

from fewvit.heads.ranking import Gallery
from fewvit.index.fitting import stored_fitter
from fewvit.index.storage.memories import read_gallery, read_whole_memory
from fewvit.index.storage.reader import Reader
from fewvit.index.storage.records import ClassRow
from fewvit.runtime.session import score_runner

if TYPE_CHECKING:
    from fewvit.models.scoring import Scorer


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
    make_fitter, classes = stored_fitter(reader), reader.count("classes")
    memory = read_whole_memory(reader)

    @cache
    def make() -> Scorer:
        from fewvit.models.scoring import Scorer

        return Scorer(make_fitter().head, memory, classes)

    return make
