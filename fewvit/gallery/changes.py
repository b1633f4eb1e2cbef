"""How any edit reaches the file: plan it, do the slow work, and only then take the write lock.

If another writer came first, the work is done again on what that one left.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from fewvit.answering.snapshot import Snapshot
from fewvit.calibration.calibration import DEFAULT_KEEP, Calibration, usual_score
from fewvit.encoders.embedding import Embedded
from fewvit.errors import log
from fewvit.gallery import fitting
from fewvit.gallery.photos import pictures_of
from fewvit.store import history
from fewvit.store.audit import audit_for_edit
from fewvit.store.connection import MovedError, WriteLock, reading, write_lock
from fewvit.store.history import Rows
from fewvit.store.memories import read_template
from fewvit.store.networks import read_exposure
from fewvit.store.reader import Numbered, Reader
from fewvit.store.schema import ClassRow, Edit, Photo, from_blobs, to_blob
from fewvit.store.writer import Writer

TRIES = 3  # After these, an edit works under the lock, so that quicker ones cannot starve it.
PROBES_AT_ONCE = 64  # A large index is read for so many at a time, which holds off writers.


@dataclass(frozen=True)
class Change:
    """The rows that an edit takes out and puts in. The memory and the calibration follow."""

    summary: str = ""  # For the history, such as "drop 2 photos".
    old: Rows = Rows()
    new: Rows = Rows()
    images: Sequence[Embedded] = ()  # Whose pictures are stored.
    refit: bool = False  # Even if the index is compressed.
    undoes: Edit | None = None

    @property
    def regrouped(self) -> set[int]:
        """The classes that gain or lose a photo, or in which one changes its group."""
        old, new = (
            {(photo.class_id or 0, photo.id, photo.group) for photo in rows.photos}
            for rows in (self.old, self.new)
        )
        return {class_id for class_id, *_ in old ^ new}

    @property
    def emptied(self) -> list[str]:
        staying = {row.id for row in self.new.classes}
        return [row.label for row in self.old.classes if row.id not in staying]

    def write(self, writer: Writer) -> None:
        history.exchange(writer, self.old, self.new)
        thumbnails = writer.manifest.build.thumbnails and bool(self.new.photos)  # Not of probes.
        for image in self.images:
            for picture in pictures_of(image, thumbnails):
                writer.add_picture(picture)
        if self.undoes:
            history.forget(writer, self.undoes)
            writer.delete_unused_pictures(p.hash for p in (*self.old.photos, *self.old.probes))
        elif self.summary:
            history.remember(writer, self.summary, self.old, self.new)


Plan = Callable[[Reader], Change]  # It may be called again, and so must change nothing itself.
Write = Callable[[Writer], None]


class Ready(NamedTuple):
    """What is left of an edit once its slow work is done."""

    revision: str
    writes: Sequence[Write]


def make(path: Path, plan: Plan) -> Change:
    """Make the change that `plan` asks for, as one transaction. An empty one writes nothing."""
    change = Change()

    def prepare() -> Ready:
        nonlocal change
        with reading(path) as reader:
            audit_for_edit(reader)
            change, revision = plan(reader), reader.revision
            derive = _what_follows(reader, change)
        if change == Change():
            return Ready(revision, [])
        derived = [derive(path, revision, change)] if derive else []
        return Ready(revision, [change.write, *derived])

    commit(path, prepare)
    return change


def commit(path: Path, prepare: Callable[[], Ready]) -> None:
    for _ in range(TRIES):
        with suppress(MovedError):
            if (ready := prepare()).writes:
                with write_lock(path) as lock:
                    _write(lock, ready)
            return
    with write_lock(path) as lock:
        if (ready := prepare()).writes:
            _write(lock, ready)


def _write(lock: WriteLock, ready: Ready) -> None:
    with lock.writing(at=ready.revision) as writer:
        before = writer.manifest.calibration
        for write in ready.writes:
            write(writer)
    after = writer.manifest
    if after.rates and before.kind == "separate" and after.calibration.kind != "separate":
        log.warning(
            "Too few calibration photos are left that are not enrolled, so there are no "
            "shortlists now, and the enrolled photos set the threshold that keeps "
            f"{before.keep:.0%}. Run `fewvit index calibrate` on new photos."
        )


def _what_follows(reader: Reader, change: Change) -> Callable[[Path, str, Change], Write] | None:
    """Choose the least work that brings the memory and the calibration up to date."""
    old, new = change.old, change.new
    if change.refit or change.regrouped:
        if reader.count("classes") == len(old.classes) - len(new.classes):
            return lambda *_: _clear
        return _redo_classes if reader.manifest.rule and not change.refit else _refit
    if new.rates:
        return _recalibrate
    return _refit if not reader.manifest.rule and _names_matter(reader, change) else None


def _names_matter(reader: Reader, change: Change) -> bool:
    """They do under `--names`, and if a class takes or leaves a calibration stranger's label."""
    old, new = change.old.classes, change.new.classes
    if {(row.id, row.extra) for row in old} != {(row.id, row.extra) for row in new}:
        return True
    labels = {row.label for row in old} ^ {row.label for row in new}
    return bool(labels) and any(probe.extra.decode() in labels for probe in reader.probes())


def _after(
    rows: Iterable[Numbered], old: Sequence[Numbered], new: Sequence[Numbered]
) -> Iterator[Numbered]:
    replaced = {row.id for row in old}
    return chain((row for row in rows if row.id not in replaced), new)


def _clear(writer: Writer) -> None:
    writer.replace_references(None, [])
    for name in ("codes", "names", "memory", "score"):
        writer.put_blob(name, b"")
    rates = writer.manifest.rates
    writer.update(
        calibration=Calibration(keep=rates.keep if rates else DEFAULT_KEEP), estimate=None
    )


def _refit(path: Path, revision: str, change: Change) -> Write:
    old, new = change.old, change.new
    with reading(path, revision) as reader:
        manifest, make_fitter = reader.manifest, fitting.stored_fitter(reader)

        def classes() -> Iterator[ClassRow]:
            """Few fits read them, and there may be a million."""
            return _after(reader.classes(), old.classes, new.classes)

        photos = _after(reader.photos(), old.photos, new.photos)
        support, ids = fitting.support_of(photos, manifest.build, classes())
        probes = fitting.still_apt(_after(reader.probes(), old.probes, new.probes), classes())
        exposure = read_exposure(reader)
    rates = new.rates if new.rates != old.rates else manifest.rates
    return fitting.fit(make_fitter(), support, ids, exposure, probes, rates).write


def _redo_classes(path: Path, revision: str, change: Change) -> Write:
    """In a compressed index, leave the metric, codes, calibration and estimate as they are."""
    old, new, regrouped = change.old, change.new, change.regrouped
    albums: dict[int, list[Photo]] = {class_id: [] for class_id in sorted(regrouped)}
    with reading(path, revision) as reader:
        memory, build, fit = read_template(reader), reader.manifest.build, reader.manifest.fit
        before = [photo for row in old.classes for photo in reader.photos_of(row)]
    assert fit and fit.rule
    for photo in _after(before, old.photos, new.photos):
        if photo.class_id in regrouped:
            albums[photo.class_id].append(photo)
    references: dict[int, list[bytes]] = {class_id: [] for class_id in albums}
    for class_id, photos in albums.items():
        if photos:
            vectors = fitting.support_of(photos, build)[0].flattened().vectors
            references[class_id] = list(map(to_blob, fitting.enrol(memory, vectors, fit.rule)))
    removed = [class_id for class_id, photos in albums.items() if not photos]

    def write(writer: Writer) -> None:
        for class_id, blobs in references.items():
            writer.redo_references(class_id, blobs)
        estimate = writer.manifest.estimate and writer.manifest.estimate.without(removed)
        writer.update(fit=replace(fit, edits=fit.edits + 1), estimate=estimate)

    return write


def _recalibrate(path: Path, revision: str, change: Change) -> Write:
    probes, rates = change.new.probes, change.new.rates
    assert rates
    with reading(path, revision) as reader:
        snapshot, classes = Snapshot.load(path, reader), reader.count("classes")
    judged = []
    for start in range(0, len(probes), PROBES_AT_ONCE):
        some = probes[start : start + PROBES_AT_ONCE]
        vectors = from_blobs((p.embedding for p in some), snapshot.manifest.build.dimensions)
        judged += snapshot.outcomes(vectors, [probe.class_id for probe in some])
    score = usual_score(classes, own_logits=snapshot.manifest.scoring in ("graph", "torch"))
    calibration, estimate = fitting.calibrate_on_probes(probes, judged, classes, score, rates)
    return lambda writer: writer.update(calibration=calibration, estimate=estimate, estimated=True)
