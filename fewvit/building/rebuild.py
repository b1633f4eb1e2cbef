"""Embedding an index's photos again with another recipe, as one edit of the same file."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fewvit.building.recipe import Recipe
from fewvit.building.recogniser import Recogniser
from fewvit.datasets.examples import Example, Scene
from fewvit.datasets.problems import Cause, Problem, judge, problems_of
from fewvit.encoders.ensemble import Embedded, Ensemble, labelled
from fewvit.errors import FewvitError, listing, plural
from fewvit.files import explaining_writes
from fewvit.gallery import fitting
from fewvit.gallery.changes import Change, Ready, commit
from fewvit.gallery.copies import Copier, copying, suited
from fewvit.gallery.draft import Draft
from fewvit.gallery.inspecting import Parts, fresh_patches
from fewvit.gallery.naming import name_of
from fewvit.gallery.originals import GONE, ROLES, Originals, all_photos, kept_copies
from fewvit.gallery.photos import store_image
from fewvit.gallery.probes import usable_probes
from fewvit.gallery.scenes import images_of
from fewvit.gallery.supports import support_of
from fewvit.images.decoding import CHANGED, content_hash
from fewvit.images.sources import Box, Crop
from fewvit.outputs import PHOTOS, locked, work_beside
from fewvit.store import history
from fewvit.store.connection import reading
from fewvit.store.history import Rows
from fewvit.store.manifest import Manifest
from fewvit.store.reader import Reader
from fewvit.store.schema import ClassRow, Photo, to_blob
from fewvit.store.writer import Writer
from fewvit.training.tuner import resumable

TRAINED_ON = Cause(
    "calibration photo", "that the new model was trained on", "Calibrate on others first"
)
LOST_SCENE = Cause("scene", GONE, "Put each back, or drop it", outcome="Learning to find without")


def rebuild(
    path: Path,
    resolve: Callable[[], Recipe],
    keep_photos: bool,
    strict: bool,
    pile: Sequence[Example] | None = None,
    keep_pile: bool = False,
) -> None:
    """The file is untouched until the end, and takes along any edit that was made meanwhile.

    A photo that cannot be had keeps its row. It keeps its vectors too, if they still hold. A new
    `pile` takes the place of the unlabelled photos, and `keep_pile` stores copies of it.
    """
    with locked(path), _scratch_folder(path) as scratch:
        _, first, rows, _ = _contents(path)
        files = Files(path, scratch)
        files.gather(rows)
        recipe, names = resolve(), {row.label: name_of(row) for row in rows.classes if row.photos}
        if any(row.is_name_only for row in rows.classes):
            recipe = _with_names(recipe)
        recogniser = Recogniser(recipe, files.examples(rows))
        recogniser.name_vectors(names.values())  # First, since it may fail.
        keep_photos = keep_photos or first.build.keep_photos
        describe = partial(recogniser.describe, first.build.thumbnails, keep_photos)
        is_other = recipe.tune is not None or describe().id != first.build.id
        seen = (p.path for p in rows.of("calibration") if recogniser.exposure.has_seen(p.hash))
        scenes, lost = files.scenes() if recipe.detect else ({}, [])
        lost += files.originals.losses() if is_other else []
        judge(problems_of(TRAINED_ON, seen) + lost, strict)
        newest = max((photo.id for photo in rows.of("enrolled")), default=0)
        last_built = first.last_built if recipe.tune is None else newest

        def prepare() -> Ready:
            """A second try embeds only what came since the first."""
            revision, manifest, old, past = _contents(path)
            images, build = files.embed(old, recogniser.ensemble, copier), describe()
            if build.id == manifest.build.id:
                images = images | _stored(
                    path, revision, [p for p in old.photos if p.id not in images]
                )
            vectors = recogniser.name_vectors(map(name_of, [*old.classes, *past]))

            def named(row: ClassRow) -> ClassRow:
                return row._replace(name_vector=to_blob(vectors[name_of(row)]) if vectors else b"")

            shape = -1, 1 + build.extra_views, build.dimensions
            classes = [named(row) for row in old.classes if row.answers]
            with reading(path, revision) as reader:
                change = _replacing_pile(reader, new_pile)
                support, ids = support_of(
                    old.of("enrolled"),
                    lambda ids: np.array([images[n].vectors for n in ids], "f4").reshape(shape),
                    classes,
                    reader.thumbnail,
                )
            usable = usable_probes(old.of("calibration"), classes)
            probes = {probe: images[probe.id].vectors[0] for probe in usable if probe.id in images}
            fitter, exposure, rates = recogniser.fitter, recogniser.exposure, manifest.rates
            kept = (p for p in set(old.of("unlabelled")) - {*change.old.photos} if p.id in images)
            unlabelled = {photo: images[photo.id].vectors[0] for photo in kept}
            unlabelled |= {p: change.images[p.id].vectors[0] for p in change.new.photos}
            parts = Parts(old.of("enrolled"), fresh_patches(images)) if build.inspector else None
            fitted = fitting.fit(
                fitter, support, ids, exposure, build.slack, probes, rates, unlabelled, parts
            )

            labels = {row.id: row.label for row in classes}
            store_finder = recogniser.judge_finder(support, [labels[n] for n in ids], fitted)

            def write(writer: Writer) -> None:
                writer.replace_build(build)
                history.exchange(writer, Rows(old.classes), Rows(list(map(named, old.classes))))
                history.rewrite_past_classes(writer, named)
                for photo in old.photos:
                    if photo.id in images:
                        store_image(writer, photo, images[photo.id])
                for scene in writer.scenes():
                    if (new := copies.get(scene.hash)) and not writer.copy(scene):
                        store_image(writer, scene, new.image)
                recogniser.store(writer)
                writer.update(last_built=last_built)

            return Ready(revision, [write, change.write, fitted.write, store_finder])

        with (
            resumable(path),
            copying(path, keep_photos != first.build.keep_photos) as copier,
            copying(path, pile is not None and (keep_photos or keep_pile)) as pile_copier,
        ):
            aliases = {file: photo for photo, file in files.contents.items()}
            taken = {photo.hash for photo in (*rows.of("enrolled"), *rows.of("calibration"))}
            spare = files.unlabelled(rows) if pile is None else pile
            recogniser.tune(
                path, names, aliases, [each for each in spare if each.hash not in taken]
            )
            new_pile = None if pile is None else _embedded(pile, recogniser.ensemble, pile_copier)
            recogniser.learn_finder(scenes)
            copies = dict(zip(scenes, copier.scenes([*scenes.values()]), strict=True))
            commit(path, prepare)


def _with_names(recipe: Recipe) -> Recipe:
    """Classes that have only a name must not fall silent."""
    if recipe.names is False or recipe.inspect:
        raise FewvitError(
            "Some classes have no photos, and are recognised by their names alone. Keep --names, "
            "or first give each a photo or remove it."
        )
    return replace(recipe, names=True)


def _embedded(pile: Sequence[Example], ensemble: Ensemble, copier: Copier) -> list[Embedded]:
    images = [example.image for example in pile]
    return list(labelled(pile, copier.attach(images, ensemble.for_naming().embed(images))))


def _replacing_pile(reader: Reader, images: Sequence[Embedded] | None) -> Change:
    """Unlike the rest of a rebuild, this can be undone."""
    if images is None:
        return Change()
    (draft := Draft(reader)).add_unlabelled(images, replacing=True)
    return draft.change(f"take {plural(len(images), 'unlabelled photo')}")


class Files:
    """A file for each photo: the original, or else its kept copy in a scratch folder."""

    def __init__(self, index: Path, scratch: Path) -> None:
        self._index, self._scratch, self.originals = index, scratch, Originals(index)
        self._files: dict[str, Path | Crop] = {}  # By the photo's hash.
        self.contents: dict[str, str] = {}  # The hash of that file, which a copy may change.
        self._embedded: dict[int, Embedded] = {}  # By the photo's id.

    def gather(self, rows: Rows) -> None:
        self.originals.find(rows.photos)
        self._files |= self.originals.files
        self.contents |= {content: content for content in self.originals.files}
        wanted = self.originals.copied - self._files.keys()
        for photo, copy in kept_copies(self._index, (p for p in rows.photos if p.hash in wanted)):
            if copy:
                file = self._files[photo.hash] = self._scratch / photo.hash
                self.contents[photo.hash] = content_hash(copy)
                with explaining_writes(self._scratch):
                    file.write_bytes(copy)

    def examples(self, rows: Rows) -> list[Example]:
        """List the enrolled photos as a build would read them."""
        labels = {row.id: row.label for row in rows.classes}
        photos = sorted(rows.of("enrolled"), key=lambda p: (labels[p.class_id or 0], p.path))
        return [Example(self._files[p.hash], labels[p.class_id or 0], p.group) for p in photos]

    def unlabelled(self, rows: Rows) -> list[Example]:
        hashes = [photo.hash for photo in rows.of("unlabelled") if photo.hash in self._files]
        return [Example(self._files[content], "", hash=content) for content in hashes]

    def scenes(self) -> tuple[dict[str, Scene], list[Problem]]:
        """Return, by hash, those that have boxes or are known to be empty. Some may be lost."""
        with reading(self._index) as reader:
            boxes, labels = (
                reader.boxes_in(reader.scenes()),
                {r.id: r.label for r in reader.classes()},
            )
        usable = [scene for scene, own in boxes.items() if own or scene.role == "background"]
        scenes, lost = {}, []
        for scene, image in images_of(self._index, usable):
            if isinstance(image, bytes):
                with explaining_writes(self._scratch):
                    (file := self._scratch / f"scene-{scene.hash}").write_bytes(image)
                image = file
            if image:
                own = sorted((labels[p.class_id or 0], Box.parse(p.box)) for p in boxes[scene])
                scenes[scene.hash] = Scene(
                    image, [b for _, b in own], [n for n, _ in own], scene.group
                )
            else:
                lost.append(Problem(LOST_SCENE, f"{scene.id}  {scene.path}"))
        return scenes, lost

    def embed(self, rows: Rows, ensemble: Ensemble, copier: Copier) -> dict[int, Embedded]:
        """Return, by id, each photo that can be had."""
        self.gather(rows)
        errors, todo = [], [p for p in rows.photos if p.id not in self._embedded]
        for role in ROLES:
            photos = [photo for photo in todo if photo.role == role and photo.hash in self._files]
            files = [self._files[photo.hash] for photo in photos]
            results = copier.attach(files, suited(ensemble, role).embed(files))
            for photo, result in zip(photos, results, strict=True):
                if result.error or result.hash != self.contents[photo.hash]:
                    errors.append(f"{photo.id}  {photo.path}: {result.error or CHANGED}")
                self._embedded[photo.id] = replace(result, thumbnail=b"")
        if errors:
            lines = listing(errors, 100, "\n  ")
            raise FewvitError(f"{self._index} is unchanged, since these cannot be read:\n  {lines}")
        return self._embedded


class Contents(NamedTuple):
    revision: str
    manifest: Manifest
    rows: Rows
    past: list[ClassRow]  # What an undo may bring back.


def _contents(path: Path) -> Contents:
    with reading(path) as reader:
        reader.require_intact()
        if not reader.manifest.classes:
            raise FewvitError(f"{path} has no photos to rebuild from. Use `fewvit index build`.")
        rows = Rows([*reader.classes(), *reader.empty_classes()], all_photos(reader))
        return Contents(reader.revision, reader.manifest, rows, history.past_classes(reader))


def _stored(path: Path, revision: str, photos: list[Photo]) -> dict[int, Embedded]:
    with reading(path, revision) as reader:
        return {
            photo.id: Embedded(None, photo.hash, vectors, patches=reader.patches(photo))
            for photo in photos
            if len(vectors := reader.all_views(photo))
        }


@contextmanager
def _scratch_folder(path: Path) -> Iterator[Path]:
    """Its name is fixed, so that the next rebuild clears what a killed one left."""
    folder = work_beside(path, PHOTOS)
    with explaining_writes(path):
        folder.mkdir(exist_ok=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
