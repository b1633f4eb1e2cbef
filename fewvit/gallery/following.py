"""Where each photo of a source belongs. Of a source and a person, the later word wins.

A photo remembers the label that its source last gave it. While the source still says that, the
photo stays where it is. Corrections do the same for photos that have left, and for whole labels.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from fewvit.datasets.examples import Example
from fewvit.datasets.filing import folder_of, label_of
from fewvit.datasets.paths import is_filed_as, shown_path
from fewvit.gallery.photos import Source, file_at, location_of, storable
from fewvit.images.sources import path_of
from fewvit.store.reader import Reader
from fewvit.store.schema import Correction, Photo, fingerprint


class File(NamedTuple):
    """An image of the source."""

    example: Example
    location: str | None

    @classmethod
    def of(cls, example: Example) -> "File":
        path = path_of(example.image)
        return cls(example, location_of(path) if path else None)

    @property
    def hash(self) -> str:
        return self.example.hash

    @property
    def label(self) -> str:
        return self.example.label


class Placing(NamedTuple):
    file: File
    label: str  # Of its class, after the sync.
    photo: Photo | None = None  # If it is enrolled.


class Following:
    """One revision of an index, beside the files of a source."""

    def __init__(self, reader: Reader, source: Source, files: Iterable[File]) -> None:
        self.source = source
        self.classes = {row.id: row for row in (*reader.classes(), *reader.empty_classes())}
        self.labels = {number: row.label for number, row in self.classes.items()}  # Afterwards.
        self.photos, aliases = list(reader.photos()), reader.aliases()
        self._enrolled: dict[str, list[Photo]] = defaultdict(list)
        for photo in self.photos:
            self._enrolled[photo.hash].append(photo)
        self._files = self._distinct(files, aliases)
        self.former = self._former_places()
        self.corrections = {
            each.id: each._replace(source=source.id) if each.source in self.former else each
            for each in reader.corrections()
        }
        self._ids = self._ids_by_label()
        self._by_hand = {photo.id for photo in self.photos if self._is_misfiled(photo)}
        self._follow_retagged_files(reader)
        self._folders = dict(self._renamed_folders())
        self._follow_renamed_folders()

        self.placings: list[Placing] = []
        self.absent: list[Photo] = []
        self.kept_out: list[File] = []
        self.newly_kept_out: list[File] = []  # No correction names them in this source yet.
        left: dict[str, list[Correction]] = defaultdict(list)
        for each in self.corrections.values():
            left[each.hash or ""].append(each)
        for content, by_label in self._files.items():
            self._place(self._enrolled.get(content, []), by_label, left[fingerprint(content)])
        self.absent += [photo for photo in self.photos if photo.hash not in self._files]
        self.corrections = {n: each for n, each in self.corrections.items() if n > 0}

    def is_own(self, photo: Photo) -> bool:
        return self.source.has_given(photo) or (photo.source in self.former and _is_lost(photo))

    def is_by_hand(self, photo: Photo) -> bool:
        return photo.id in self._by_hand

    def class_for(self, label: str) -> str:
        """Return the label of the class that takes what the source files so."""
        return self.labels.get(self._ids.get(fingerprint(label), 0), label)

    def described(self, photo: Photo, file: File, label: str) -> Photo:
        """Return the photo as this source has it. A mere copy in the same class changes nothing."""
        if self._is_copy(photo, file) and label == self.labels[photo.class_id or 0]:
            return photo
        if path := path_of(file.example.image):
            shown = storable(shown_path(path, self.source.root, file.label))
            photo = photo._replace(path=shown, location=file.location)
        group = storable(file.example.group) if file.example.group else photo.group
        origin = photo.origin or "sync"
        return photo._replace(label=file.label, source=self.source.id, group=group, origin=origin)

    def _distinct(
        self, files: Iterable[File], aliases: Mapping[str, str]
    ) -> dict[str, dict[str, File]]:
        """By hash and label. Of identical files, take the one that was enrolled, or the first."""
        distinct: dict[str, dict[str, File]] = defaultdict(dict)
        for file in files:
            content = (
                file.hash if file.hash in self._enrolled else aliases.get(file.hash, file.hash)
            )
            places = [photo.location for photo in self._enrolled.get(content, [])]
            if file.label not in distinct[content] or (file.location and file.location in places):
                distinct[content][file.label] = file
        return dict(distinct)

    def _former_places(self) -> set[str | None]:
        """Find the sources that have moved here: most of their photos have."""
        others = [p for p in self.photos if p.origin != "hand" and not self.source.has_given(p)]
        sizes = Counter(photo.source for photo in others)
        moved = Counter(p.source for p in others if p.hash in self._files and _is_lost(p))
        return {source for source, count in moved.items() if 2 * count > sizes[source]}

    def _ids_by_label(self) -> dict[str, int]:
        """A label means what it first meant in this source, or else what it means in the index."""
        rules = [c for c in self.corrections.values() if not c.hash and c.class_id in self.classes]
        mine = {self.source.id} | {p.source for p in self.photos if self.source.has_given(p)}
        ids = {each.filed_as: each.class_id or 0 for each in rules}
        for number, label in self.labels.items():  # A long label is cut short as a folder's name.
            ids[fingerprint(label_of(folder_of(label)))] = ids[fingerprint(label)] = number
        return ids | {c.filed_as: c.class_id or 0 for c in reversed(rules) if c.source in mine}

    def _is_misfiled(self, photo: Photo) -> bool:
        return photo.label is None or self._ids.get(fingerprint(photo.label)) != photo.class_id

    def _follow_retagged_files(self, reader: Reader) -> None:
        """A file with new tags is a new photo, but what was decided of its pixels still holds."""
        new = {
            fingerprint(file.example.pixels): fingerprint(content)
            for content, by_label in self._files.items()
            for file in by_label.values()
            if file.example.pixels and content not in self._enrolled
        }
        if not new:
            return
        present = set(map(fingerprint, self._files))
        for each in list(self.corrections.values()):
            if each.pixels in new and each.hash not in present:
                self.corrections[each.id] = each._replace(hash=new[each.pixels])
        settled = {each.hash for each in self.corrections.values()}
        gone = (p for p in self.photos if p.hash not in self._files and self.is_own(p))
        latest = {reader.pixels(photo): photo for photo in sorted(gone)}
        for pixels, content in new.items():
            photo = latest.get(pixels)
            if photo and photo.label and self.is_by_hand(photo) and content not in settled:
                # It lasts only until `_place` has used it, so it needs no id of the index's.
                meant = fingerprint(photo.label), content, photo.class_id
                self.corrections[-photo.id] = Correction(-photo.id, self.source.id, *meant)

    def _renamed_folders(self) -> Iterator[tuple[str, str]]:
        """Yield the fingerprint of each label that has gone, and the label that replaced it."""
        own = [p for p in self.photos if p.label and self.is_own(p)]
        known = [(fingerprint(photo.label or ""), fingerprint(photo.hash)) for photo in own]
        known += [(c.filed_as, c.hash) for c in self._own(self.corrections.values()) if c.hash]
        files = {fingerprint(content): by_label for content, by_label in self._files.items()}
        present, sizes = self._present_labels(), Counter(filed_as for filed_as, _ in known)
        moves: dict[str, Counter[str]] = defaultdict(Counter)
        for filed_as, content in known:
            if filed_as not in present:
                moves[filed_as].update(list(files.get(content, ()))[:1])
        for old, destinations in moves.items():
            for new, count in destinations.items():
                is_free = self._ids.get(fingerprint(new)) in (None, self._ids.get(old))
                is_whole = len(destinations) == 1 and 2 * count > sizes[old]
                if is_free and is_whole and fingerprint(new) not in sizes:
                    yield old, new

    def _follow_renamed_folders(self) -> None:
        """The class takes the new name, unless other folders fill it too. Corrections go along."""
        filled = set(map(self._ids.get, self._present_labels()))
        for old, new in self._folders.items():
            class_id = self._ids.get(old)
            if class_id and class_id not in filled and fingerprint(new) not in self._ids:
                self.labels[class_id], self._ids[fingerprint(new)] = new, class_id
                filled.add(class_id)
        for each in self._own(list(self.corrections.values())):
            if each.filed_as in self._folders:
                filed_as = fingerprint(self._folders[each.filed_as])
                self.corrections[each.id] = each._replace(filed_as=filed_as)
                if not each.hash:
                    del self.corrections[each.id]

    def _place(self, photos: list[Photo], files: dict[str, File], left: list[Correction]) -> None:
        """Settle one image: its enrolled `photos`, its `files` by label, and those that `left`."""
        spare, files, held = [], dict(files), set[str]()

        def place(file: File, label: str, photo: Photo | None = None) -> None:
            """A class holds each image once."""
            if label not in held:
                held.add(label)
                self.placings.append(Placing(file, label, photo))
            elif photo:
                self.absent.append(photo)

        labels = set(map(fingerprint, files))
        if outdated := [each for each in self._own(left) if each.filed_as not in labels]:
            outdated += [each for each in left if each.source != self.source.id]
            left = [each for each in left if each not in outdated]
            for each in outdated:
                del self.corrections[each.id]
        for photo in photos:
            if same := next((file for file in files.values() if self._agrees(photo, file)), None):
                place(files.pop(same.label), self.labels[photo.class_id or 0], photo)
            else:
                spare.append(photo)
        spare.sort(key=lambda photo: photo.origin == "hand")  # Those are the last to move.
        for file in files.values():
            verdicts = [each for each in left if each.filed_as == fingerprint(file.label)]
            if not (verdicts or photos or any(self._own(left))):  # A copy, or a file unseen so far.
                verdicts = left
            if verdicts and (label := self.labels.get(verdicts[-1].class_id or 0)):
                del self.corrections[verdicts[-1].id]
                left.remove(verdicts[-1])
                place(file, label, spare.pop(0) if spare else None)
            elif verdicts:
                self.kept_out.append(file)
                self.newly_kept_out += [] if any(self._own(verdicts)) else [file]
            elif spare and self._overrules(spare[0], file):
                place(file, self.labels[spare[0].class_id or 0], spare.pop(0))
            else:
                place(file, self.class_for(file.label), spare.pop(0) if spare else None)
        self.absent += spare

    def _agrees(self, photo: Photo, file: File) -> bool:
        """Whether the source says what it said before, or what the index says."""
        if photo.label == file.label:
            return True
        if (
            self.is_by_hand(photo)
            and self._folders.get(fingerprint(photo.label or "")) == file.label
        ):
            return True
        place = photo.source is None and photo.location  # An older format recorded only that.
        if place and is_filed_as(file_at(place), file.label):
            return True
        return self.class_for(file.label) == self.labels[photo.class_id or 0]

    def _overrules(self, photo: Photo, file: File) -> bool:
        """Whether the photo was placed by hand, and its own file has not moved since."""
        if photo.label is None:
            return not _is_lost(photo)
        return self.is_by_hand(photo) and self._is_copy(photo, file)

    def _is_copy(self, photo: Photo, file: File) -> bool:
        """Whether the photo came from another source, and is still there."""
        is_elsewhere = photo.location not in (None, file.location) and not self.is_own(photo)
        return is_elsewhere and photo.label is not None and not _is_lost(photo)

    def _own(self, corrections: Iterable[Correction]) -> Iterator[Correction]:
        return (each for each in corrections if each.source == self.source.id)

    def _present_labels(self) -> set[str]:
        return set(map(fingerprint, {label for own in self._files.values() for label in own}))


def _is_lost(photo: Photo) -> bool:
    return photo.location is not None and not os.path.lexists(file_at(photo.location))
