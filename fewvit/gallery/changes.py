"""How any edit reaches the file: plan it, do the slow work, and only then take the write lock.

If another writer came first, the work is done again on what that one left.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fewvit.answering.snapshot import Snapshot
from fewvit.arrays import in_blocks
from fewvit.calibration.calibration import DEFAULT_KEEP, Calibration, usual_score
from fewvit.encoders.ensemble import Embedded
from fewvit.encoders.inspector import Patches
from fewvit.errors import log
from fewvit.gallery import fitting
from fewvit.gallery.health import why_nothing_is_sure
from fewvit.gallery.inspecting import Parts, fresh_patches, read_memories
from fewvit.gallery.photos import store_image
from fewvit.gallery.probes import calibrate_on_probes, usable_probes
from fewvit.gallery.supports import support_of
from fewvit.heads.fitter import Fitter
from fewvit.store import history
from fewvit.store.connection import MovedError, WriteLock, reading, write_lock
from fewvit.store.history import Rows
from fewvit.store.memories import read_exposure, read_template
from fewvit.store.patches import clear_patch_memories
from fewvit.store.reader import Numbered, Reader
from fewvit.store.schema import Edit, Photo, Role, to_blob
from fewvit.store.writer import Writer
from fewvit_episodes.sampler import positions

TRIES = 3  # After these, an edit works under the lock, so that quicker ones cannot starve it.
PROBES_AT_ONCE = 64  # A large index is read for so many at a time, which holds off writers.

_recorded = ContextVar[list[int]]("recorded")


@dataclass(frozen=True)
class Change:
    """The rows that an edit takes out and puts in. The memory and the calibration follow."""

    summary: str = ""  # For the history, such as "drop 2 photos".
    old: Rows = Rows()
    new: Rows = Rows()
    images: Mapping[int, Embedded] = field(default_factory=dict)  # Of the new photos, by id.
    refit: bool = False  # Even if the index is compressed.
    undoes: Edit | None = None
    remarks: Sequence[str] = ()  # For the user, once it is made.

    @property
    def regrouped(self) -> set[int]:
        """The classes that gain or lose a photo, or in which one changes its group."""
        old, new = (
            {(photo.class_id or 0, photo.id, photo.group) for photo in rows.of("enrolled")}
            for rows in (self.old, self.new)
        )
        return {class_id for class_id, *_ in old ^ new}

    @property
    def arrivals(self) -> int:
        """How many photos come into a class, from outside or from another."""
        before = {(photo.id, photo.class_id) for photo in self.old.of("enrolled")}
        return sum((photo.id, photo.class_id) not in before for photo in self.new.of("enrolled"))

    def vectors(self, reader: Reader, ids: Sequence[int], views: int = 0) -> np.ndarray:
        """As the reader's, with the new photos too."""
        return reader.vectors(ids, views, {n: image.vectors for n, image in self.images.items()})

    def embedded(self, reader: Reader, role: Role) -> dict[Photo, np.ndarray]:
        """Return the photos that will have this role, and their vectors. Some may have none."""
        stored = _after(reader.photos(role), self.old.photos, self.new.of(role))
        photos = [each for each in stored if each.id in self.images or reader.has_vectors(each)]
        vectors = self.vectors(reader, [photo.id for photo in photos])[:, 0]
        return dict(zip(photos, vectors, strict=True))

    def thumbnails(self, reader: Reader) -> Callable[[Photo], bytes | None]:
        """As the reader's, with the new photos too."""
        kept = reader.manifest.build.thumbnails
        fresh = {n: image.thumbnail for n, image in self.images.items() if kept}
        return lambda photo: fresh.get(photo.id) or reader.thumbnail(photo)

    def write(self, writer: Writer) -> None:
        """New photos are numbered again, since the inbox may have taken their ids meanwhile."""
        ids = {planned: n for n, planned in enumerate(self.images, writer.next_id("photos"))}
        photos = [photo._replace(id=ids.get(photo.id, photo.id)) for photo in self.new.photos]
        dropped = history.forget(writer, self.undoes) if self.undoes else []
        history.exchange(writer, self.old, new := replace(self.new, photos=photos))
        for planned, photo in zip(self.new.photos, photos, strict=True):
            if planned.id in self.images:
                store_image(writer, photo, self.images[planned.id])
        if self.summary and not self.undoes:
            history.remember(writer, self.summary, self.old, new)
        writer.sweep([*self.old.photos, *dropped])


Plan = Callable[[Reader], Change]  # It may be called again, and so must change nothing itself.
Write = Callable[[Writer], None]


class Ready(NamedTuple):
    """What is left of an edit once its slow work is done."""

    revision: str
    writes: Sequence[Write]


@contextmanager
def recording() -> Iterator[list[int]]:
    """Yield a list, which gets the id of each edit that this thread makes."""
    ids: list[int] = []
    token = _recorded.set(ids)
    try:
        yield ids
    finally:
        _recorded.reset(token)


def make(path: Path, plan: Plan) -> Change:
    """Make the change that `plan` asks for, as one transaction. An empty one writes nothing."""
    change = Change()

    def prepare() -> Ready:
        nonlocal change
        with reading(path) as reader:
            reader.require_intact()
            change, revision = plan(reader), reader.revision
            derive = _what_follows(reader, change)
        if change == Change():
            return Ready(revision, [])
        derived = [derive(path, revision, change)] if derive else []
        return Ready(revision, [change.write, *derived])

    commit(path, prepare)
    for remark in change.remarks:
        log.warning(remark)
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
        before, edit_id = writer.manifest.calibration, writer.next_id("history")
        for write in ready.writes:
            write(writer)
    after = writer.manifest
    if writer.next_id("history") > edit_id:
        _recorded.get([]).append(edit_id)
    if after.rates and before.kind == "separate" and after.calibration.kind != "separate":
        log.warning(
            "Too few calibration photos are left that are not enrolled, so there are no "
            "shortlists now, and the enrolled photos set the threshold that keeps "
            f"{before.keep:.0%}. Run `fewvit index calibrate` on new photos."
        )
    was_promised = before.sure_above is not None and before.max_error == after.calibration.max_error
    if was_promised and (reason := why_nothing_is_sure(after.calibration)):
        log.warning(reason)


def _what_follows(reader: Reader, change: Change) -> Callable[[Path, str, Change], Write] | None:
    """Choose the least work that brings the memory and the calibration up to date."""
    old, new = change.old, change.new
    answering = [sum(row.answers for row in rows.classes) for rows in (old, new)]
    if reader.manifest.classes == answering[0] - answering[1]:
        return lambda *_: _clear
    rates, inspects = reader.manifest.rates, reader.manifest.build.inspector
    may_lag = reader.manifest.rule and not (inspects or (rates and rates.max_error))
    if change.refit or old.of("unlabelled") or new.of("unlabelled"):
        return refit
    if change.regrouped:
        return _redo_classes if may_lag else refit
    if new.rates:  # Its photos leave any pile.
        has_more = inspects or reader.count("unlabelled") or reader.count("names only")
        return refit if has_more else _recalibrate
    is_affected = old.of("calibration") or new.of("calibration") or _names_matter(reader, change)
    return refit if is_affected and not may_lag else None


def _names_matter(reader: Reader, change: Change) -> bool:
    """They do under `--names`, and if a class takes or leaves a calibration stranger's label."""
    old, new = change.old.classes, change.new.classes
    before, after = ({(r.id, r.name_vector, r.answers) for r in rows} for rows in (old, new))
    if before != after:
        return True
    labels = {row.label for row in old} ^ {row.label for row in new}
    strangers = (probe for probe in reader.photos("calibration") if probe.class_id is None)
    return bool(labels) and any(probe.label in labels for probe in strangers)


def _after(
    rows: Iterable[Numbered], old: Sequence[Numbered], new: Sequence[Numbered]
) -> Iterator[Numbered]:
    replaced = {row.id for row in old}
    return chain((row for row in rows if row.id not in replaced), new)


def _clear(writer: Writer) -> None:
    writer.replace_references(None, [])
    for name in ("codes", "fine codes", "names", "names alone", "memory", "score"):
        writer.put_blob(name, b"")
    clear_patch_memories(writer)
    keep = rates.keep if (rates := writer.manifest.rates) else DEFAULT_KEEP
    writer.update(calibration=Calibration(keep=keep), estimate=None, pile=None, given_away=False)


def refit(path: Path, revision: str, change: Change) -> Write:
    def stored_patches(photo: Photo) -> Patches | None:
        with reading(path, revision) as reader:
            return reader.patches(photo)

    old, new = change.old, change.new
    with reading(path, revision) as reader:
        manifest, head, exposure = reader.manifest, reader.saved("head"), read_exposure(reader)
        rows = _after(reader.answering_classes(), old.classes, new.classes)
        classes = [row for row in rows if row.answers]
        photos = list(_after(reader.photos(), old.photos, new.of("enrolled")))
        with_views = partial(change.vectors, reader, views=manifest.build.extra_views)
        support, ids = support_of(photos, with_views, classes, change.thumbnails(reader))
        stored, pile = (change.embedded(reader, role) for role in ("calibration", "unlabelled"))
        parts = Parts(photos, fresh_patches(change.images), stored_patches, read_memories(reader))
    probes = {probe: stored[probe] for probe in usable_probes(stored, classes)}
    rates = new.rates if new.rates != old.rates else manifest.rates
    build, fitter = manifest.build, Fitter.load(head)
    others = probes, rates, pile, parts if build.inspector else None
    return fitting.fit(fitter, support, ids, exposure, build.slack, *others).write


def _redo_classes(path: Path, revision: str, change: Change) -> Write:
    """In a compressed index, leave the metric, codes, calibration and estimate as they are."""
    references: dict[int, list[bytes]] = {class_id: [] for class_id in sorted(change.regrouped)}
    with reading(path, revision) as reader:
        memory, build, fit = read_template(reader), reader.manifest.build, reader.manifest.fit
        assert fit and fit.rule
        before = [photo for row in change.old.classes for photo in reader.photos_of(row)]
        photos = list(_after(before, change.old.photos, change.new.of("enrolled")))
        with_views = partial(change.vectors, reader, views=build.extra_views)
        for class_id, rows in positions(photo.class_id for photo in photos).items():
            if class_id in references:
                support, _ = support_of([photos[row] for row in rows], with_views)
                vectors = fitting.enrol(memory, support.flattened().vectors, fit.rule)
                references[class_id] = list(map(to_blob, vectors))
    removed = [class_id for class_id, blobs in references.items() if not blobs]

    def write(writer: Writer) -> None:
        for class_id, blobs in references.items():
            writer.redo_references(class_id, blobs)
        estimate = writer.manifest.estimate and writer.manifest.estimate.without(removed)
        writer.update(fit=replace(fit, edits=fit.edits + 1), estimate=estimate)

    return write


def _recalibrate(path: Path, revision: str, change: Change) -> Write:
    probes, rates = change.new.photos, change.new.rates
    assert rates
    with reading(path, revision) as reader:
        snapshot, classes = Snapshot.load(path, reader), reader.count("classes")
        vectors = change.vectors(reader, [probe.id for probe in probes])[:, 0]
    judged = []
    for rows in in_blocks(range(len(probes)), PROBES_AT_ONCE):
        judged += snapshot.outcomes(vectors[rows], [probes[row].class_id for row in rows])
    score = usual_score(classes, own_logits=snapshot.manifest.scoring in ("graph", "torch"))
    scale, slack = snapshot.search.memory.scale, snapshot.manifest.build.slack
    calibration, estimate = calibrate_on_probes(
        dict(zip(probes, judged, strict=True)), classes, score, scale, rates, slack
    )
    return lambda writer: writer.update(calibration=calibration, estimate=estimate, estimated=True)
