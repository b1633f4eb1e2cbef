"""Making an index follow a folder or a label file."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fewvit.answering.live import LiveIndex
from fewvit.answering.snapshot import require_build
from fewvit.datasets.examples import Example, report_conflicts, report_unreadable
from fewvit.encoders.ensemble import Embedded, hashed
from fewvit.errors import listing, log, plural
from fewvit.gallery.changes import Change, Draft, make
from fewvit.gallery.copies import intake
from fewvit.gallery.edits import warn_of_emptied
from fewvit.gallery.naming import Namer
from fewvit.gallery.photos import file_at, location_of, storable
from fewvit.images.decoding import CHANGED
from fewvit.images.sources import path_of
from fewvit.store.connection import MovedError, reading
from fewvit.store.reader import Reader
from fewvit.store.schema import ClassRow, Photo


def sync(
    index: LiveIndex, examples: Sequence[Example], prune: bool, dry_run: bool, strict: bool
) -> dict[str, Any]:
    survey = Survey(examples)
    foreseen = _planned(index, survey, prune)
    new = foreseen.found.new
    if dry_run:
        survey.note(new, hashed([file.example.image for file in new], decode=True), strict)
        planned = _planned(index, survey, prune)
    else:
        with intake(index, enrolling=True) as take_in:
            survey.note(new, take_in([file.example for file in new]), strict)
            planned = _carried_out(index, survey, prune, foreseen)
    planned.warn()
    return planned.to_json()


class File(NamedTuple):
    """An image of the data that an index follows."""

    example: Example
    hash: str
    location: str | None

    @classmethod
    def of(cls, example: Example, content: str) -> "File":
        path = path_of(example.image)
        return cls(example, content, location_of(path) if path else None)

    @property
    def label(self) -> str:
        return self.example.label

    def describing(self, photo: Photo) -> Photo:
        """Return the photo with this file's place, and its group if it has one."""
        path, group = path_of(self.example.image), self.example.group
        if path and self.location != photo.location:
            photo = photo._replace(path=storable(path), location=self.location)
        return photo._replace(
            group=storable(group) if group else photo.group, origin=photo.origin or "sync"
        )


class Match(NamedTuple):
    photo: Photo
    file: File


@dataclass
class Differences:
    new: list[File] = field(default_factory=list)
    staying: list[Match] = field(default_factory=list)  # In their class.
    moving: list[Match] = field(default_factory=list)
    absent: list[Photo] = field(default_factory=list)

    @property
    def arriving(self) -> list[File]:
        return [*self.new, *(match.file for match in self.moving)]

    def successors(self, classes: Mapping[int, ClassRow]) -> dict[int, str]:
        """Find the classes that the data has under one other label, with most of their photos."""
        destinations: dict[int, list[str]] = defaultdict(list)
        for photo, file in (*self.staying, *self.moving):
            destinations[photo.class_id or 0].append(file.label)
        return {
            class_id: labels[0]
            for class_id, labels in sorted(destinations.items())
            if len(set(labels)) == 1
            and labels[0] != classes[class_id].label
            and 2 * len(labels) > classes[class_id].photos
        }


def compare(
    photos: Iterable[Photo],
    labels: Mapping[int, str],
    files: list[File],
    aliases: Mapping[str, str],
) -> Differences:
    """`labels` names the photos' classes. A hash among the `aliases` counts as another."""
    enrolled: dict[str, list[Photo]] = defaultdict(list)
    for photo in photos:
        enrolled[aliases.get(photo.hash, photo.hash)].append(photo)
    found = Differences()
    for content, by_label in _distinct(files, enrolled, aliases).items():
        spare = []
        for photo in enrolled.pop(content, []):
            if file := by_label.pop(labels[photo.class_id or 0], None):
                found.staying.append(Match(photo, file))
            else:
                spare.append(photo)
        spare.sort(key=lambda photo: photo.origin == "hand")  # Those are the last to move.
        unmatched = list(by_label.values())
        found.moving += map(Match, spare, unmatched)
        found.new += unmatched[len(spare) :]
        found.absent += spare[len(unmatched) :]
    found.absent += [photo for photos in enrolled.values() for photo in photos]
    return found


def _distinct(
    files: list[File], enrolled: Mapping[str, list[Photo]], aliases: Mapping[str, str]
) -> dict[str, dict[str, File]]:
    """Of a class's identical files, take the one that was enrolled, or else the first."""
    distinct: dict[str, dict[str, File]] = defaultdict(dict)
    for file in files:
        content = aliases.get(file.hash, file.hash)
        places = [photo.location for photo in enrolled.get(content, [])]
        if file.label not in distinct[content] or (file.location and file.location in places):
            distinct[content][file.label] = file
    return distinct


class Survey:
    """The data's images: each one's hash, the new ones' vectors, and which cannot be read."""

    def __init__(self, examples: Sequence[Example]) -> None:
        results = list(hashed([example.image for example in examples]))
        self._files = [File.of(e, r.hash) for e, r in zip(examples, results, strict=True)]
        self._errors = {n: result.error for n, result in enumerate(results) if result.error}
        self.embedded: dict[str, Embedded] = {}  # By hash.

    def note(self, files: Sequence[File], results: Iterable[Embedded], strict: bool) -> None:
        """Take in what became of the new files, and name all that cannot be read."""
        failed = {}
        for file, result in zip(files, results, strict=True):
            if result.error or result.hash != file.hash:
                failed[file.hash] = result.error or CHANGED
            else:
                self.embedded[file.hash] = result
        self._errors |= {n: failed[f.hash] for n, f in enumerate(self._files) if f.hash in failed}
        examples = [file.example for file in self._files]
        report_unreadable(examples, self._errors, strict)
        hashes = {n: file.hash for n, file in enumerate(self._files) if n not in self._errors}
        report_conflicts(examples, hashes, strict)

    def files(self, readable: bool) -> list[File]:
        return [file for n, file in enumerate(self._files) if (n not in self._errors) == readable]


class SyncPlan:
    """What a sync does to one revision."""

    def __init__(self, reader: Reader, survey: Survey, prune: bool) -> None:
        self.classes = {row.id: row for row in reader.classes()}
        self.labels = {number: row.label for number, row in self.classes.items()}
        self.found = compare(
            reader.photos(), self.labels, survey.files(readable=True), reader.aliases()
        )
        out_of_reach = {file.location for file in survey.files(readable=False)} - {None}
        self.gone = [
            photo
            for photo in self.found.absent
            if photo.origin in ("build", "sync")
            and photo.location not in out_of_reach
            and not _is_out_of_reach(photo)
        ]
        self.pruned = self.gone if prune else []
        self.updated = [m for m in self.found.staying if m.file.describing(m.photo) != m.photo]
        self.renamed = _renamed(self.classes, self.found)
        self._dropped = {photo.hash for photo in reader.photos("dropped") if photo.class_id}

    def change(self, reader: Reader, embedded: Mapping[str, Embedded], namer: Namer) -> Change:
        draft, ids = Draft(reader), {label: number for number, label in self.labels.items()}
        for class_id, label in self.renamed.items():
            row, ids[label] = self.classes[class_id], class_id
            draft.put_class(namer.named(reader, row, row._replace(label=label)))
        for label in sorted(self.new_labels() - ids.keys()):
            ids[label] = draft.new_class(label, namer.vector(reader, label)).id
        for file in self.found.new:
            path, group = path_of(file.example.image), file.example.group
            draft.add(replace(embedded[file.hash], path=path, group=group), ids[file.label], "sync")
        for photo, file in (*self.updated, *self.found.moving):
            draft.alter(photo, file.describing(photo)._replace(class_id=ids[file.label]))
        draft.drop(self.pruned)
        counts = len(self.found.new), len(self.found.moving), len(self.pruned)
        return draft.change("sync ({:,} added, {:,} moved, {:,} removed)".format(*counts))

    def new_labels(self) -> set[str]:
        return {file.label for file in self.found.arriving} - set(self.labels.values())

    def warn(self) -> None:
        left = [m.photo for m in self.found.staying] + self.found.absent
        sizes = Counter(photo.class_id for photo in left)
        sizes.subtract(photo.class_id for photo in self.pruned)
        refilled = {file.label for file in self.found.arriving}
        stay = self.renamed.keys() | {n for n, label in self.labels.items() if label in refilled}
        warn_of_emptied(
            [label for n, label in self.labels.items() if not sizes[n] and n not in stay]
        )
        for class_id in self.found.successors(self.classes).keys() & stay - self.renamed.keys():
            log.warning(
                f"The photos of {self.labels[class_id]!r} are replaced by others, but its data and "
                "calibration photos stay. Check that they still apply."
            )
        if back := [_name(file) for file in self.found.new if file.hash in self._dropped]:
            log.warning(
                f"The data has {plural(len(back), 'photo')} that the index had dropped: "
                f"{listing(back, 5)}. To keep a photo out, delete it from the data too."
            )
        unmoved = [m.file for m in self.found.moving if m.photo.location == m.file.location]
        if relabelled := [_name(file) for file in unmoved if file.location]:
            log.warning(
                f"The data's label wins for {plural(len(relabelled), 'photo')} that the index had "
                f"under another: {listing(relabelled, 5)}. Make corrections in the data too."
            )
        if unsure := [photo.path for photo in self.found.absent if photo.origin is None]:
            log.warning(
                f"Keeping {plural(len(unsure), 'photo')} that the data lacks, since an older "
                f"release did not record whether they were added by hand: {listing(unsure, 5)}. "
                "`fewvit index drop` takes them out."
            )

    def to_json(self) -> dict[str, Any]:
        return {
            "added": len(self.found.new),
            "moved": len(self.found.moving),
            "removed": len(self.pruned),
            "updated": len(self.updated),
            "stale": len(self.gone) - len(self.pruned),
            "renamed": {self.labels[class_id]: label for class_id, label in self.renamed.items()},
            "plan": list(self._steps()),
        }

    def _steps(self) -> Iterator[dict[str, str | None]]:
        for file in self.found.new:
            yield {"path": path_of(file.example.image), "from": None, "to": file.label}
        for photo, file in self.found.moving:
            path, label = file.describing(photo).path, self.labels[photo.class_id or 0]
            yield {"path": path, "from": label, "to": file.label}
        for photo in self.pruned:
            yield {"path": photo.path, "from": self.labels[photo.class_id or 0], "to": None}


def _planned(index: LiveIndex, survey: Survey, prune: bool) -> SyncPlan:
    with reading(index.path) as reader:
        return SyncPlan(reader, survey, prune)


def _carried_out(index: LiveIndex, survey: Survey, prune: bool, planned: SyncPlan) -> SyncPlan:
    """The `planned` so far says which names to embed. Return the one that was followed."""
    namer = Namer(index.path, planned.new_labels())

    def plan(reader: Reader) -> Change:
        nonlocal planned
        require_build(index.path, reader.manifest.build, list(survey.embedded.values()))
        planned = SyncPlan(reader, survey, prune)
        if any(file.hash not in survey.embedded for file in planned.found.new):
            raise MovedError(f"Photos were dropped from {index.path} meanwhile. Sync again.")
        return planned.change(reader, survey.embedded, namer)

    make(index.path, plan)
    return planned


def _renamed(classes: Mapping[int, ClassRow], found: Differences) -> dict[int, str]:
    """A class that the data has under a new label is the same class, and keeps all that it has."""
    taken = {row.label for row in classes.values()}
    refilled = {file.label for file in found.arriving}
    renamed = {}
    for class_id, label in found.successors(classes).items():
        if label not in taken and classes[class_id].label not in refilled:
            renamed[class_id] = label
            taken.add(label)
    return renamed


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


def _name(file: File) -> str:
    return path_of(file.example.image) or "an image in memory"
