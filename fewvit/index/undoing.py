"""Taking an edit back, and giving up the means to."""

from pathlib import Path

from fewvit.data.images import short
from fewvit.errors import StateError
from fewvit.index.audit import audit_for_edit
from fewvit.index.changes import Change, Ready, commit, make
from fewvit.index.storage import history
from fewvit.index.storage.connection import compact, reading
from fewvit.index.storage.reader import Reader
from fewvit.index.storage.trials import read_exposure, write_trials
from fewvit.index.storage.writer import Writer


def undo(path: Path, expected: int | None) -> str:
    """Return the summary of the edit that it took back."""

    def plan(reader: Reader) -> Change:
        if (last := history.last_edit(reader)) is None:
            raise StateError(
                f"There is nothing to undo in {path}. An index remembers its last "
                f"{history.MOST_EDITS} edits since it was built or rebuilt."
            )
        if expected not in (None, last.edit.id):
            raise StateError(
                f"Nothing was undone, because the last edit is now another: {last.edit.summary}."
            )
        calibrated = last.after.rates is not None
        return Change(
            last.edit.summary, last.after, last.before, refit=calibrated, undoes=last.edit
        )

    return make(path, plan).summary


def forget(path: Path) -> int:
    """Erase what is left of the photos that are not enrolled. Return how many the history held."""
    with reading(path) as reader:
        fit = reader.manifest.fit
    if fit and fit.edits:  # A compressed index still has their codes.
        make(path, lambda reader: Change(refit=True))
    erased = 0

    def prepare() -> Ready:
        nonlocal erased
        with reading(path) as reader:
            audit_for_edit(reader)
            revision, erased = reader.revision, reader.count("dropped")
            if trials := read_exposure(reader).trials:
                enrolled = {short(photo.hash) for photo in reader.photos()}
                trials = [trial.of_only(enrolled) for trial in trials]

        def write(writer: Writer) -> None:
            history.forget_all(writer)
            write_trials(writer, trials)

        return Ready(revision, [write])

    commit(path, prepare)
    compact(path)
    return erased
