"""How any edit reaches the file: plan it, do the slow work, and only then take the write lock.

If another writer came first, the work is done again on what that one left.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from fewvit.calibration.calibration import Calibration, Rates
from fewvit.errors import log
from fewvit.index import fitting
from fewvit.index.audit import audit_for_edit
from fewvit.index.snapshot import Snapshot
from fewvit.index.storage.connection import MovedError, WriteLock, reading, write_lock
from fewvit.index.storage.memories import read_template
from fewvit.index.storage.reader import Reader
from fewvit.index.storage.records import ClassRow, DamageError, Photo, Picture, from_blobs, to_blob
from fewvit.index.storage.trials import read_exposure
from fewvit.index.storage.writer import Writer

TRIES = 3  # After these, an edit works under the lock, so that quicker ones cannot starve it.
PROBES_AT_ONCE = 64  # A large index is read for so many at a time, which holds off writers.


@dataclass(frozen=True)
class Change:
    """What an edit does to the classes and photos. The memory and the calibration follow."""

    classes: Sequence[ClassRow] = ()  # New or altered.
    removed: Sequence[int] = ()  # Classes.
    photos: Sequence[Photo] = ()  # New.
    pictures: Sequence[Picture] = ()
    probes: Sequence[Photo] = ()  # If there are `rates`, these replace the old ones.
    rates: Rates | None = None
    refit: bool = False  # Even if the index is compressed.

    def after(self, photos: Iterable[Photo]) -> Iterator[Photo]:
        return (photo for photo in photos if photo.class_id not in self.removed)

    def write(self, writer: Writer) -> None:
        for class_id in self.removed:
            writer.remove_class(class_id)
        for row in self.classes:
            writer.put_class(row)
        for photo in self.photos:
            if not writer.add_photo(photo):
                raise DamageError("a photo is both in it and not")
        for picture in self.pictures:
            writer.add_picture(picture)
        if self.rates:
            writer.replace_probes(self.probes)
            writer.update(rates=self.rates)


Plan = Callable[[Reader], Change]  # It may be called again, and so must change nothing itself.
Write = Callable[[Writer], None]


@dataclass(frozen=True)
class Prepared:
    revision: str
    change: Change
    write_derived: Write | None

    def commit(self, lock: WriteLock) -> None:
        with lock.writing(at=self.revision) as writer:
            before = writer.manifest.calibration
            self.change.write(writer)
            if self.write_derived:
                self.write_derived(writer)
        if before.kind == "separate" and writer.manifest.calibration.kind != "separate":
            log.warning(
                "Too few calibration photos are left that are not enrolled, so there are no "
                "shortlists now, and the enrolled photos must vouch for keeping "
                f"{before.keep:.0%}. Run `fewvit index calibrate` on new photos."
            )


def make(path: Path, plan: Plan) -> Change:
    """Make the change that `plan` asks for, as one transaction. An empty one writes nothing."""
    for _ in range(TRIES):
        with suppress(MovedError):
            prepared = _prepare(path, plan)
            if prepared.change != Change():
                with write_lock(path) as lock:
                    prepared.commit(lock)
            return prepared.change
    with write_lock(path) as lock:
        prepared = _prepare(path, plan)
        if prepared.change != Change():
            prepared.commit(lock)
        return prepared.change


def _prepare(path: Path, plan: Plan) -> Prepared:
    with reading(path) as reader:
        audit_for_edit(reader)
        change, revision, compressed = plan(reader), reader.revision, reader.manifest.rule
        emptied = reader.count("classes") == len(change.removed) and not change.photos
    write: Write | None = None
    if change.photos or change.removed or change.refit:
        if emptied:
            write = _clear
        elif compressed and not change.refit:
            write = _redo_classes(path, revision, change)
        else:
            write = _refit(path, revision, change)
    elif change.rates:
        write = _recalibrate(path, revision, change.probes, change.rates)
    return Prepared(revision, change, write)


def _clear(writer: Writer) -> None:
    writer.replace_references(None, [])
    writer.put_blob("codes", b"")
    writer.put_blob("names", b"")
    writer.update(calibration=Calibration(keep=writer.manifest.calibration.keep), estimate=None)


def _refit(path: Path, revision: str, change: Change) -> Write:
    with reading(path, revision) as reader:
        manifest, make_fitter = reader.manifest, fitting.stored_fitter(reader)
        photos = chain(change.after(reader.photos()), change.photos)
        rows = chain(reader.classes(), change.classes)
        support, ids = fitting.support_of(photos, manifest.build, rows)
        probes, exposure = list(change.after(reader.probes())), read_exposure(reader)
    return fitting.fit(make_fitter(), support, ids, exposure, probes, manifest.rates).write


def _redo_classes(path: Path, revision: str, change: Change) -> Write:
    """In a compressed index, leave the metric, codes, calibration and estimate as they are."""
    references: dict[int, list[bytes]] = {class_id: [] for class_id in change.removed}
    with reading(path, revision) as reader:
        memory, fit = read_template(reader), reader.manifest.fit
        assert fit and fit.rule
        for owner in change.classes:
            photos = [photo for photo in change.photos if photo.class_id == owner.id]
            photos += reader.photos_of(owner._replace(photos=owner.photos - len(photos)))
            vectors = fitting.support_of(photos, reader.manifest.build)[0].flattened().vectors
            references[owner.id] = list(map(to_blob, fitting.enrol(memory, vectors, fit.rule)))

    def write(writer: Writer) -> None:
        for class_id, blobs in references.items():
            writer.redo_references(class_id, blobs)
        estimate = writer.manifest.estimate and writer.manifest.estimate.without(change.removed)
        writer.update(fit=replace(fit, edits=fit.edits + 1), estimate=estimate)

    return write


def _recalibrate(path: Path, revision: str, probes: Sequence[Photo], rates: Rates) -> Write:
    with reading(path, revision) as reader:
        snapshot, classes = Snapshot.load(path, reader), reader.count("classes")
    judged = []
    for start in range(0, len(probes), PROBES_AT_ONCE):
        some = probes[start : start + PROBES_AT_ONCE]
        vectors = from_blobs((p.embedding for p in some), snapshot.manifest.build.dimensions)
        judged += snapshot.outcomes(vectors, [probe.class_id for probe in some])
    calibration, estimate = fitting.calibrate_on_probes(probes, judged, classes, rates)
    return lambda writer: writer.update(calibration=calibration, estimate=estimate, estimated=True)
