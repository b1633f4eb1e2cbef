"""How the enrolled photos differ from a folder's, by content."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fewvit.datasets.examples import Example
from fewvit.gallery.photos import location_of, storable
from fewvit.images.sources import path_of
from fewvit.store.schema import ClassRow, Photo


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
