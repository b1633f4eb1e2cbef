"""Embedding an index's photos again with another recipe, as one edit of the same file."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from fewvit.building.recipe import Recipe
from fewvit.building.recogniser import Recogniser
from fewvit.datasets.examples import Example
from fewvit.encoders.ensemble import Embedded, Ensemble
from fewvit.errors import FewvitError, complain, listing, log, plural
from fewvit.files import explaining_writes
from fewvit.gallery import copies, fitting
from fewvit.gallery.changes import Ready, commit
from fewvit.gallery.naming import name_of
from fewvit.gallery.photos import store_image
from fewvit.images.decoding import CHANGED, content_hash
from fewvit.images.sources import Crop
from fewvit.outputs import locked
from fewvit.store import history
from fewvit.store.connection import reading
from fewvit.store.history import Rows
from fewvit.store.manifest import Manifest
from fewvit.store.schema import to_blob
from fewvit.store.writer import Writer
from fewvit.training.tuner import folder_beside, resumable


def rebuild(path: Path, resolve: Callable[[], Recipe], keep_photos: bool, strict: bool) -> None:
    """The file is untouched until the end, and takes along any edit that was made meanwhile."""
    with locked(path), _scratch_folder(path) as scratch:
        _, first, rows = _contents(path)
        sources = Sources(path, scratch, strict)
        sources.gather(rows)
        recipe, names = resolve(), {row.label: name_of(row) for row in rows.classes}
        recogniser = Recogniser(recipe, sources.examples(rows))
        recogniser.name_vectors(names.values())  # First, since it may fail.
        if first.ledger.rows.get("history"):
            log.warning("The history does not carry over, so earlier edits cannot be undone.")
        last_built = first.last_built if recipe.tune is None else rows.of("enrolled")[-1].id
        keep_photos = keep_photos or first.build.keep_photos

        def prepare() -> Ready:
            """A second try embeds only what came since the first."""
            revision, manifest, old = _contents(path)
            images = sources.embed(old, recogniser.ensemble, copier)
            vectors = recogniser.name_vectors(map(name_of, old.classes))
            classes = [
                row._replace(name_vector=to_blob(vectors[name_of(row)]) if vectors else b"")
                for row in old.classes
            ]
            new = Rows(classes, [photo for photo in old.photos if photo.id in images])
            support, ids = fitting.support_of(
                new.of("enrolled"), lambda ids: np.stack([images[n].vectors for n in ids]), classes
            )
            usable = fitting.usable_probes(new.of("calibration"), classes)
            probes = {probe: images[probe.id].vectors[0] for probe in usable}
            fitter, exposure, rates = recogniser.fitter, recogniser.exposure, manifest.rates
            build = recogniser.describe(manifest.build.thumbnails, keep_photos)
            fitted = fitting.fit(fitter, support, ids, exposure, build.slack, probes, rates)

            def write(writer: Writer) -> None:
                history.forget_all(writer)
                writer.replace_build(build)
                history.exchange(writer, old, new)
                for photo in new.photos:
                    store_image(writer, photo, images[photo.id])
                writer.sweep(old.photos)
                recogniser.store(writer)
                writer.update(last_built=last_built)

            return Ready(revision, [write, fitted.write])

        with (
            resumable(path),
            copies.copying(path, keep_photos != first.build.keep_photos) as copier,
        ):
            recogniser.tune(path, names, {file: photo for photo, file in sources.contents.items()})
            commit(path, prepare)


class Sources:
    """A file for each photo: the original, or else its kept copy in a scratch folder."""

    def __init__(self, index: Path, scratch: Path, strict: bool) -> None:
        self._index, self._scratch, self._strict = index, scratch, strict
        self._files: dict[str, Path | Crop] = {}  # By the photo's hash.
        self.contents: dict[str, str] = {}  # The hash of that file, which a smaller copy changes.
        self._lost: set[str] = set()
        self._embedded: dict[int, Embedded] = {}  # By the photo's id.

    def gather(self, rows: Rows) -> None:
        """Stop if an enrolled photo cannot be had. A calibration photo is only left out."""
        known = self._files.keys() | self._lost
        photos = [photo for photo in rows.photos if photo.hash not in known]
        originals = copies.find_originals(self._index, photos)
        self._files |= originals
        self.contents |= {content: content for content in originals}
        for photo, copy in copies.kept_copies(
            self._index, (p for p in photos if p.hash not in originals)
        ):
            if copy:
                file = self._files[photo.hash] = self._scratch / photo.hash
                self.contents[photo.hash] = content_hash(copy)
                with explaining_writes(self._scratch):
                    file.write_bytes(copy)
        enrolled = rows.of("enrolled")
        copies.require_none_missing(self._index, [p for p in enrolled if p.hash not in self._files])
        if lost := [p for p in photos if p.hash not in self._files and p.role == "calibration"]:
            self._lost |= {photo.hash for photo in lost}
            complain(
                f"Leaving out {plural(len(lost), 'calibration photo')} with no copy, whose "
                f"original is gone or has changed:\n  {copies.name_each(lost)}\n"
                "Run `fewvit index calibrate` again afterwards.",
                self._strict,
            )

    def examples(self, rows: Rows) -> list[Example]:
        """List the enrolled photos as a build would read them."""
        labels = {row.id: row.label for row in rows.classes}
        photos = sorted(rows.of("enrolled"), key=lambda p: (labels[p.class_id or 0], p.path))
        return [Example(self._files[p.hash], labels[p.class_id or 0], p.group) for p in photos]

    def embed(self, rows: Rows, ensemble: Ensemble, copier: copies.Copier) -> dict[int, Embedded]:
        """Return, by id, each photo that can be had. Only enrolled ones get extra views."""
        self.gather(rows)
        errors = []
        for role in ("enrolled", "calibration", "inbox"):
            photos = [
                p for p in rows.of(role) if p.hash in self._files and p.id not in self._embedded
            ]
            files = [self._files[photo.hash] for photo in photos]
            results = ensemble.with_views(ensemble.views * (role == "enrolled")).embed(files)
            for photo, result in zip(photos, copier.attach(files, results), strict=True):
                if result.error or result.hash != self.contents[photo.hash]:
                    errors.append(f"{photo.id}  {photo.path}: {result.error or CHANGED}")
                self._embedded[photo.id] = replace(result, thumbnail=b"")
        if errors:
            lines = listing(errors, 100, "\n  ")
            raise FewvitError(f"{self._index} is unchanged, since these cannot be read:\n  {lines}")
        return self._embedded


def _contents(path: Path) -> tuple[str, Manifest, Rows]:
    with reading(path) as reader:
        reader.require_intact()
        if not reader.count("enrolled"):
            raise FewvitError(f"{path} has no photos to rebuild from. Use `fewvit index build`.")
        photos = [*reader.photos(), *reader.photos("calibration"), *reader.photos("inbox")]
        return reader.revision, reader.manifest, Rows(list(reader.classes()), photos)


@contextmanager
def _scratch_folder(path: Path) -> Iterator[Path]:
    """Its name is fixed, so that the next rebuild clears what a killed one left."""
    folder = folder_beside(path).with_suffix(".fewvit-photos")
    with explaining_writes(path):
        folder.mkdir(exist_ok=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
