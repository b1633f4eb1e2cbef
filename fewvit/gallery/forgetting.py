"""`index forget`: erasing what is left of the photos that an index no longer holds."""

import shutil
from pathlib import Path

from fewvit.encoders.cache import EMBEDDINGS, Cache
from fewvit.encoders.encoder import TUNED
from fewvit.errors import listing, log, plural
from fewvit.files import explaining_writes
from fewvit.gallery.changes import Ready, commit
from fewvit.gallery.edits import refit
from fewvit.images.decoding import short
from fewvit.outputs import PHOTOS, TUNING, locked, work_beside
from fewvit.store import history
from fewvit.store.connection import compact, reading
from fewvit.store.memories import read_exposure, write_trials
from fewvit.store.writer import Writer


def forget(path: Path) -> int:
    """Return how many photos the history held. A rebuild would write them again, so none may run.

    The whole cache goes, since it may hold photos that left the history long ago.
    """
    with locked(path):
        erased = _erase_history(path)
        compact(path)
        Cache(EMBEDDINGS).clear()
        for folder in filter(Path.exists, (work_beside(path, kind) for kind in (TUNING, PHOTOS))):
            with explaining_writes(folder):
                shutil.rmtree(folder)
    return erased


def _erase_history(path: Path) -> int:
    with reading(path) as reader:
        fit = reader.manifest.fit
    if fit and fit.edits:  # A compressed index still has their codes.
        refit(path)
    erased, learned, shown_in = 0, 0, list[str]()

    def prepare() -> Ready:
        nonlocal erased
        with reading(path) as reader:
            reader.require_intact()
            revision = reader.revision
            erased = reader.count("dropped") + reader.count("dropped unlabelled")
            gone = reader.photos("dropped")
            wholes = {photo.file_hash for photo in gone}
            shown_in[:] = [s.path for s in reader.scenes() if s.hash in wholes and reader.copy(s)]
        return Ready(revision, [history.forget_all, forget_in_tuning])

    def forget_in_tuning(writer: Writer) -> None:
        nonlocal learned
        if TUNED not in writer.manifest.build.columns:
            return
        enrolled = {short(p.hash) for p in (*writer.photos(), *writer.photos("unlabelled"))}
        write_trials(writer, [trial.of_only(enrolled) for trial in read_exposure(writer).trials])
        model = writer.description(TUNED)
        kept = [content for content in model["trained_on"] if content in enrolled]
        writer.put_description(TUNED, model | {"trained_on": kept})
        learned = len(model["trained_on"]) - len(kept)

    commit(path, prepare)
    if shown_in:
        log.warning(
            f"What the erased boxes showed is still in the kept scenes {listing(shown_in, 5)}. "
            "Drop those too, to erase it."
        )
    if learned:
        log.warning(
            f"The tuned weights hold no picture or embedding, but learned from "
            f"{plural(learned, 'erased photo')}. `fewvit index rebuild --tune` replaces them."
        )
    return erased
