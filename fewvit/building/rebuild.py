"""Embedding an index's photos again with another model, as one edit of the same file."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from fewvit.building.build import describe, store_model
from fewvit.building.recogniser import ALONE, Prepared, tuned
from fewvit.building.remodelling import Request, remodel
from fewvit.calibration.folds import Exposure
from fewvit.datasets.examples import Example
from fewvit.encoders.embedding import Embedded, embed
from fewvit.errors import FewvitError, complain, listing, log, plural
from fewvit.files import explaining_writes
from fewvit.gallery import collecting, fitting
from fewvit.gallery.changes import Ready, commit
from fewvit.gallery.copies import Copier, copying
from fewvit.gallery.naming import embed_names, name_of
from fewvit.gallery.originals import find_originals, kept_copies, name_each, require_none_missing
from fewvit.gallery.photos import pictures_of
from fewvit.images.decoding import CHANGED, content_hash, short
from fewvit.images.sources import Crop
from fewvit.networks.model import with_hashes
from fewvit.outputs import locked
from fewvit.store import history
from fewvit.store.audit import audit_for_edit
from fewvit.store.connection import reading
from fewvit.store.history import Rows
from fewvit.store.manifest import Manifest
from fewvit.store.schema import ClassRow, Photo, to_blob
from fewvit.store.writer import Writer
from fewvit.training import workspace


def rebuild(path: Path, request: Request, keep_photos: bool, strict: bool) -> None:
    """The file is untouched until the end, and takes along any edit that was made meanwhile."""
    with locked(path), _scratch_folder(path) as scratch:
        _, manifest, rows = _contents(path)
        sources = Sources(path, scratch, strict)
        sources.gather(rows)
        examples = sources.examples(rows)
        descriptions = {row.label: name_of(row) for row in rows.classes}
        prepared, tune, precision = remodel(path, request, examples, descriptions)
        if manifest.ledger.rows.get("history"):
            log.warning("The history does not carry over, so earlier edits cannot be undone.")
        with (
            workspace.offering_to_resume(path),
            copying(path, keep_photos and not manifest.build.keep_photos) as copier,
        ):
            if tune:
                prepared = tuned(prepared, examples, tune, precision, path, ALONE)
                prepared = _as_enrolled(prepared, sources.aliases())
            last_built = max(photo.id for photo in rows.photos) if tune else manifest.last_built
            renewal = Renewal(
                path, prepared, sources, copier, keep_photos, last_built, descriptions
            )
            commit(path, renewal.prepare)
        workspace.clear(workspace.folder_beside(path))


class Sources:
    """A file for each photo: the original, or else its kept copy in a scratch folder."""

    def __init__(self, index: Path, scratch: Path, strict: bool) -> None:
        self._index, self._scratch, self._strict = index, scratch, strict
        self.files: dict[str, Path | Crop] = {}  # By the photo's hash.
        self.contents: dict[str, str] = {}  # The hash of that file, which a smaller copy changes.
        self._lost: set[str] = set()

    def gather(self, rows: Rows) -> None:
        """Stop if an enrolled photo cannot be had. A calibration photo is only left out."""
        known = self.files.keys() | self._lost
        photos = [photo for photo in (*rows.photos, *rows.probes) if photo.hash not in known]
        originals = find_originals(self._index, photos)
        self.files |= originals
        self.contents |= {content: content for content in originals}
        for photo, copy in kept_copies(self._index, (p for p in photos if p.hash not in originals)):
            if copy:
                file = self.files[photo.hash] = self._scratch / photo.hash
                self.contents[photo.hash] = content_hash(copy)
                with explaining_writes(self._scratch):
                    file.write_bytes(copy)
        require_none_missing(self._index, [p for p in rows.photos if p.hash not in self.files])
        if lost := [photo for photo in photos if photo.hash not in self.files]:
            self._lost |= {photo.hash for photo in lost}
            complain(
                f"Leaving out {plural(len(lost), 'calibration photo')} with no copy, whose "
                f"original is gone or has changed:\n  {name_each(lost)}\n"
                "Run `fewvit index calibrate` again afterwards.",
                self._strict,
            )

    def examples(self, rows: Rows) -> list[Example]:
        """List the enrolled photos as a build would read them."""
        labels = {row.id: row.label for row in rows.classes}
        photos = sorted(rows.photos, key=lambda photo: (labels[photo.class_id or 0], photo.path))
        return [Example(self.files[p.hash], labels[p.class_id or 0], p.group) for p in photos]

    def aliases(self) -> dict[str, str]:
        """Map each file's short hash to its photo's."""
        return {short(file): short(photo) for photo, file in self.contents.items()}


class Renewal:
    """The index under its new model. A second try embeds only what came since the first."""

    def __init__(
        self,
        path: Path,
        prepared: Prepared,
        sources: Sources,
        copier: Copier,
        keep_photos: bool,
        last_built: int,
        descriptions: Mapping[str, str],
    ) -> None:
        self._path, self._prepared, self._sources, self._copier = path, prepared, sources, copier
        self._keep_photos, self._last_built = keep_photos, last_built
        self._names = {descriptions[label]: vector for label, vector in prepared.names.items()}
        self._exposure = Exposure(frozenset(prepared.model.trained_on), prepared.trials)
        self._enrolled: dict[str, Embedded] = {}  # By hash.
        self._probes: dict[str, Embedded] = {}

    def prepare(self) -> Ready:
        revision, manifest, old = _contents(self._path)
        self._sources.gather(old)
        prepared, views = self._prepared, self._prepared.embedder.spec.extra_views
        photos = self._renewed(old.photos, self._enrolled, views)
        probes = self._renewed(old.probes, self._probes, views=0)
        width = len(self._enrolled[photos[0].hash].vector)
        new = Rows(self._renamed(old.classes, width), photos, probes)
        keep_photos = self._keep_photos or manifest.build.keep_photos
        build = describe(prepared, width, manifest.build.thumbnails, keep_photos)
        support, ids = fitting.support_of(photos, build, new.classes)
        apt = fitting.still_apt(probes, new.classes)
        fitted = fitting.fit(prepared.fitter, support, ids, self._exposure, apt, manifest.rates)
        renew_inbox = collecting.renewal(self._path, prepared.embedder.with_views(0), build)

        def write(writer: Writer) -> None:
            history.forget_all(writer)
            history.exchange(writer, old, new)
            for image in (self._enrolled | self._probes).values():
                for picture in pictures_of(image, thumbnails=False):
                    writer.add_picture(picture)
            writer.delete_unused_pictures([*self._enrolled, *self._probes])  # Dropped meanwhile.
            store_model(writer, prepared)
            writer.update(build=build, tuning=prepared.tuning, last_built=self._last_built)

        return Ready(revision, [write, fitted.write, renew_inbox])

    def _renewed(
        self, photos: Sequence[Photo], done: dict[str, Embedded], views: int
    ) -> list[Photo]:
        files = self._sources.files
        wanted = {p.hash: p for p in photos if p.hash in files and p.hash not in done}
        images = [files[content] for content in wanted]
        results = embed(self._prepared.embedder.with_views(views), images)
        errors = []
        for photo, result in zip(
            wanted.values(), self._copier.attach(images, results), strict=True
        ):
            if result.error or result.hash != self._sources.contents[photo.hash]:
                errors.append(f"{photo.id}  {photo.path}: {result.error or CHANGED}")
            done[photo.hash] = replace(result, hash=photo.hash, box=photo.box, thumbnail=b"")
        if errors:
            lines = listing(errors, 100, "\n  ")
            raise FewvitError(f"{self._path} is unchanged, since these cannot be read:\n  {lines}")
        return [
            self._with_vectors(photo, done[photo.hash]) for photo in photos if photo.hash in done
        ]

    def _with_vectors(self, photo: Photo, image: Embedded) -> Photo:
        views = b"" if image.views is None else to_blob(image.views)
        return photo._replace(
            embedding=to_blob(image.vector),
            extra=views if photo.class_id else photo.extra,
            tuned=int(self._exposure.has_seen(photo.hash)),
        )

    def _renamed(self, classes: Sequence[ClassRow], width: int) -> list[ClassRow]:
        if not (tower := self._prepared.text_tower):
            return [row._replace(extra=b"") for row in classes]
        if late := sorted({name_of(row) for row in classes} - self._names.keys()):
            self._names.update(zip(late, embed_names(tower, late, width), strict=True))
        return [row._replace(extra=to_blob(self._names[name_of(row)])) for row in classes]


def _contents(path: Path) -> tuple[str, Manifest, Rows]:
    with reading(path) as reader:
        audit_for_edit(reader)
        if not reader.count("photos"):
            raise FewvitError(f"{path} has no photos to rebuild from. Use `fewvit index build`.")
        rows = Rows(list(reader.classes()), list(reader.photos()), list(reader.probes()))
        return reader.revision, reader.manifest, rows


def _as_enrolled(prepared: Prepared, aliases: Mapping[str, str]) -> Prepared:
    """Weights that were tuned on a photo's copy know the photo."""
    if not prepared.trials:
        return prepared
    trials = [
        replace(t, photos=[aliases.get(each, each) for each in t.photos]) for t in prepared.trials
    ]
    return replace(prepared, model=with_hashes(prepared.model, aliases), trials=trials)


@contextmanager
def _scratch_folder(path: Path) -> Iterator[Path]:
    """Its name is fixed, so that the next rebuild clears what a killed one left."""
    folder = workspace.folder_beside(path).with_suffix(".fewvit-photos")
    with explaining_writes(path):
        folder.mkdir(exist_ok=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
