"""Making an index follow a folder or a label file."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fewvit.answering.live import LiveIndex
from fewvit.answering.snapshot import require_build
from fewvit.datasets.examples import Dataset, Scene
from fewvit.datasets.filing import label_of
from fewvit.datasets.folders import EMPTY
from fewvit.datasets.paths import shown_path
from fewvit.datasets.problems import Problem
from fewvit.encoders.ensemble import Embedded, all_readable
from fewvit.errors import FewvitError, plural
from fewvit.gallery.changes import Change, make
from fewvit.gallery.copies import copying, intake
from fewvit.gallery.draft import Draft
from fewvit.gallery.following import File, Following
from fewvit.gallery.naming import Namer
from fewvit.gallery.photos import NewScene, Source, file_at, location_of, photo_of
from fewvit.images.decoding import CHANGED
from fewvit.images.sources import path_of
from fewvit.store.connection import MovedError, reading
from fewvit.store.reader import Reader
from fewvit.store.schema import Photo, fingerprint


class Asked(NamedTuple):
    source: Source
    prune: bool
    force: bool  # Even if most of its photos are gone.


def sync(index: LiveIndex, dataset: Dataset, asked: Asked, dry_run: bool) -> dict[str, Any]:
    survey = Survey(dataset)
    foreseen = _planned(index, survey, asked)
    if dry_run:
        return foreseen.to_json()
    new = [placing.file.example for placing in foreseen.new]
    build, is_zip = index.manifest().build, asked.source.is_zip
    with (
        intake(index, "enrolled", keep_photos=is_zip) as take_in,
        copying(index.path, build.detect and (build.keep_photos or is_zip)) as copier,
    ):
        for scene in copier.scenes([survey.originals[content] for content in foreseen.new_scenes]):
            survey.scenes[scene.image.hash] = scene
        for example, result in zip(new, all_readable(list(take_in(new))), strict=True):
            if result.hash != example.hash:
                raise FewvitError(f"Cannot read {result.path}: {CHANGED}. Sync again.")
            survey.embedded[result.hash] = replace(result, pixels=example.pixels)
        return _carried_out(index, survey, foreseen).to_json()


def enrolled_hashes(index: LiveIndex) -> set[str]:
    with reading(index.path) as reader:
        return {photo.hash for photo in reader.photos()}


class Match(NamedTuple):
    """An enrolled photo that the source has."""

    photo: Photo
    described: Photo  # As the source has it.
    label: str  # Of its class, after the sync.


class Survey:
    """The data's images, where the skipped ones lie, and the new ones' vectors."""

    def __init__(self, dataset: Dataset) -> None:
        self.files = list(map(File.of, dataset.examples))
        skipped = (each.image for each in dataset.problems if each.cause.grade and each.image)
        self.skipped = {location_of(str(image)) for image in skipped}
        self.embedded: dict[str, Embedded] = {}  # By hash, as are the next two.
        self.scenes: dict[str, NewScene] = {}
        self.originals: dict[str, Scene] = {}
        self.scene_at: dict[str | None, str] = {}  # The hash of each, by its location.
        for scene in dataset.scenes:
            new = NewScene.of(scene)
            self.scenes[content := new.image.hash], self.originals[content] = new, scene
            self.scene_at[location_of(scene.file)] = content


class SyncPlan:
    """What a sync does to one revision."""

    def __init__(self, reader: Reader, survey: Survey, asked: Asked) -> None:
        self.asked, self.found = asked, Following(reader, asked.source, survey.files)
        found, self._survey = self.found, survey
        self.new = [placing for placing in found.placings if not placing.photo]
        self._matches = [
            Match(photo, found.described(photo, file, label), label)
            for file, label, photo in found.placings
            if photo
        ]
        self._moving = [each for each in self._matches if each.label != self._label_of(each.photo)]
        missing = [
            photo
            for photo in found.absent
            if photo.origin in ("build", "sync") and found.is_own(photo)
        ]
        self._require_most(missing, survey)
        self._gone = list(filter(self._is_gone, missing))
        self._pruned = self._gone if asked.prune else []
        self._merged = dict(self._merged_folders())
        self._scenes = {scene.hash: scene for scene in reader.scenes()}
        boxed = {survey.scene_at.get(placing.file.location) for placing in found.placings}
        dropped = {each.hash for each in found.corrections.values()}
        self.new_scenes = [
            content
            for content, scene in survey.scenes.items()
            if content not in self._scenes
            and (content in boxed if scene.role == "scene" else fingerprint(content) not in dropped)
        ]

    def change(self, reader: Reader, embedded: Mapping[str, Embedded], namer: Namer) -> Change:
        found, draft, source = self.found, Draft(reader), self.asked.source
        draft.corrections = dict(found.corrections)
        rows = {label: found.classes[number] for number, label in found.labels.items()}
        for label, row in rows.items():
            if label != row.label:
                draft.put_class(namer.named(reader, row, row._replace(label=label)))
                for other in {p.source for p in reader.photos_of(row) if not found.is_own(p)}:
                    draft.correct(other, row.label, None, row.id)
        for label in sorted(self.new_labels() - rows.keys()):
            rows[label] = draft.new_class(label, namer.vector(reader, label))
        for class_id, label in self._merged.items():
            draft.join(found.classes[class_id], rows[label])
        for (example, _), label, _ in self.new:
            path, group = path_of(example.image), example.group
            image = replace(embedded[example.hash], path=path, group=group, label=example.label)
            draft.add(image, rows[label].id, source)
        for photo, described, label in self._matches:
            whole = photo.file_hash or self._survey.scene_at.get(described.location)
            draft.alter(photo, described._replace(class_id=rows[label].id, file_hash=whole))
        for file in found.newly_kept_out:
            draft.correct(source.id, file.label, file.hash, None)
        draft.drop(self._pruned)
        for photo in self._gone:
            if not self._pruned and photo.source in found.former:  # So that a later one prunes it.
                draft.alter(photo, photo._replace(source=source.id))
            if self._pruned and found.is_by_hand(photo):  # In case its file comes back.
                draft.correct_photo(source.id, photo, photo.class_id)
        self._follow_scenes(draft)
        counts = len(self.new), len(self._moving), len(self._pruned)
        return draft.change("sync ({:,} added, {:,} moved, {:,} removed)".format(*counts))

    def _follow_scenes(self, draft: Draft) -> None:
        source, theirs = self.asked.source, self._survey.scenes
        for content in self.new_scenes:
            draft.add_scene(theirs[content], source)
        for content, scene in self._scenes.items():
            if scene.origin == "hand" or not self.found.is_own(scene):
                continue
            if new := theirs.get(content):
                now = photo_of(new.image, scene.id, None, scene.origin or "sync", source)
                role = "scene" if new.role == "scene" else scene.role  # Boxes may be drawn by hand.
                draft.alter(scene, now._replace(role=role, added=scene.added))
            elif self.asked.prune and scene.role == "background" and self._is_gone(scene):
                draft.drop([scene])
        draft.drop_emptied_scenes(but_for=theirs)

    def _is_gone(self, photo: Photo) -> bool:
        return photo.location not in self._survey.skipped and not _is_out_of_reach(photo)

    def new_labels(self) -> set[str]:
        labels = {*self.found.labels.values(), *(each.label for each in self.found.placings)}
        return labels - {row.label for row in self.found.classes.values()}

    def to_json(self) -> dict[str, Any]:
        found, staying = (
            self.found,
            [m for m in self._matches if m.label == self._label_of(m.photo)],
        )
        before = {number: row.label for number, row in found.classes.items()}
        overruled = [p for p in found.placings if p.label != found.class_for(p.file.label)]
        return {
            "added": len(self.new),
            "moved": len(self._moving),
            "removed": len(self._pruned),
            "updated": sum(_whereabouts(m.photo) != _whereabouts(m.described) for m in staying),
            "stale": len(self._gone) - len(self._pruned),
            "corrected": len(overruled) + len(found.kept_out),
            "renamed": {
                old: found.labels[n] for n, old in before.items() if old != found.labels[n]
            },
            "merged": {before[class_id]: label for class_id, label in self._merged.items()},
            "plan": list(self._steps()),
        }

    def _steps(self) -> Iterator[dict[str, str | None]]:
        for file, label, _ in self.new:
            path = path_of(file.example.image)
            shown = path and shown_path(path, self.asked.source.root, file.label)
            yield {"path": shown, "from": None, "to": label}
        for photo, described, label in self._moving:
            yield {"path": described.path, "from": self._label_of(photo), "to": label}
        for photo in self._pruned:
            yield {"path": photo.path, "from": self._label_of(photo), "to": None}

    def _label_of(self, photo: Photo) -> str:
        return self.found.classes[photo.class_id or 0].label

    def _require_most(self, missing: Sequence[Photo], survey: Survey) -> None:
        """A disk may not be mounted. A folder that only hands over new photos is no such case."""
        if self.asked.force or not missing or (self.new and not self.asked.prune):
            return
        replaced = {file.location for file in survey.files} - {None}
        lost = sum(photo.location not in replaced for photo in missing)
        own = len(missing) + sum(each.photo.origin != "hand" for each in self._matches)
        if 2 * lost > own:
            raise FewvitError(
                f"The data lacks {lost:,} of the {plural(own, 'photo')} that came from it, so "
                "nothing was changed. Check that its disk is mounted. If they are meant to go, add "
                "--prune --force."
            )

    def _merged_folders(self) -> Iterator[tuple[int, str]]:
        """Find the classes that are left with nothing, since their photos went to one other."""
        found, pruned = self.found, Counter(photo.class_id for photo in self._pruned)
        filled = {placing.label for placing in found.placings}
        destinations: dict[int, list[str]] = defaultdict(list)
        for match in (each for each in self._moving if not found.is_by_hand(each.photo)):
            destinations[match.photo.class_id or 0].append(match.label)
        for class_id, labels in destinations.items():
            is_emptied = len(labels) + pruned[class_id] == found.classes[class_id].photos
            is_whole = len(set(labels)) == 1 and len(labels) > pruned[class_id]
            if is_emptied and is_whole and found.labels[class_id] not in filled:
                yield class_id, labels[0]


def problems_of(index: LiveIndex, found: Dataset) -> list[Problem]:
    """A class that answers by its name may have an empty folder."""
    with reading(index.path) as reader:
        names = {row.label for row in reader.name_only_classes()}
    return [p for p in found.problems if not (p.cause == EMPTY and label_of(p.name) in names)]


def _planned(index: LiveIndex, survey: Survey, asked: Asked) -> SyncPlan:
    with reading(index.path) as reader:
        return SyncPlan(reader, survey, asked)


def _carried_out(index: LiveIndex, survey: Survey, planned: SyncPlan) -> SyncPlan:
    """The `planned` so far says which names to embed. Return the one that was followed."""
    namer = Namer(index.path, planned.new_labels())

    def plan(reader: Reader) -> Change:
        nonlocal planned
        require_build(index.path, reader.manifest.build, list(survey.embedded.values()))
        planned = SyncPlan(reader, survey, planned.asked)
        if any(placing.file.hash not in survey.embedded for placing in planned.new):
            raise MovedError(f"Photos were dropped from {index.path} meanwhile. Sync again.")
        return planned.change(reader, survey.embedded, namer)

    make(index.path, plan)
    return planned


def _whereabouts(photo: Photo) -> tuple[str | None, str | None]:
    return photo.location, photo.group


def _is_out_of_reach(photo: Photo) -> bool:
    """Its folder may be closed to us, or be a link to a disk that is not mounted."""
    for folder in file_at(photo.location).parents if photo.location else []:
        try:
            with os.scandir(folder) as entries:
                if folder.is_symlink() and not any(entries):
                    return True
        except (FileNotFoundError, NotADirectoryError):
            if folder.is_symlink():
                return True
        except OSError:
            return True
    return False
