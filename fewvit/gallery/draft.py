"""An edit in the making. It is told what becomes of each photo, and keeps the classes in step."""

from collections import Counter
from collections.abc import Iterable

from fewvit.encoders.ensemble import Embedded
from fewvit.gallery.changes import Change
from fewvit.gallery.photos import photo_of
from fewvit.store.history import Rows
from fewvit.store.reader import Reader
from fewvit.store.schema import ClassRow, Origin, Photo


class Draft:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._classes: dict[int, ClassRow] = {}  # New or altered.
        self._heirs: dict[int, int] = {}  # Which class takes over another's calibration photos.
        self._old: list[Photo] = []
        self._new: list[Photo] = []
        self._images: dict[int, Embedded] = {}
        self._next_class = reader.next_id("classes")

    def new_class(self, label: str, name_vector: bytes) -> ClassRow:
        self.put_class(row := ClassRow(self._next_class, label, name_vector=name_vector))
        self._next_class += 1
        return row

    def put_class(self, row: ClassRow) -> None:
        self._classes[row.id] = row

    def bequeath(self, source: int, heir: int) -> None:
        self._heirs[source] = heir

    def add(self, image: Embedded, class_id: int, origin: Origin) -> None:
        number = self._reader.next_id("photos") + len(self._images)
        self._new.append(photo_of(image, number, class_id, origin))
        self._images[number] = image

    def drop(self, photos: Iterable[Photo]) -> None:
        self._old += photos

    def alter(self, photo: Photo, altered: Photo) -> None:
        if altered != photo:
            self._old.append(photo)
            self._new.append(altered)

    def change(self, summary: str) -> Change:
        """A class that is left with no photo goes, and its calibration photos with it."""
        growth = Counter(photo.class_id or 0 for photo in self._new)
        growth.subtract(photo.class_id for photo in self._old if photo.class_id)
        existing = self._reader.next_id("classes")
        touched = [number for number in growth.keys() | self._classes.keys() if number < existing]
        before = self._reader.classes_numbered(touched)
        rows = {row.id: row for row in before} | self._classes
        counted = [row._replace(photos=row.photos + growth[row.id]) for row in rows.values()]
        after = [row for row in counted if row.photos]
        if set(before) == set(after) and not self._old:
            return Change()
        gone = rows.keys() - {row.id for row in after}
        orphans = (
            [p for p in self._reader.photos("calibration") if p.class_id in gone] if gone else []
        )
        adopted = [
            probe._replace(class_id=heir)
            for probe in orphans
            if (heir := self._heirs.get(probe.class_id or 0))
        ]
        old, new = Rows(before, self._old + orphans), Rows(after, self._new + adopted)
        return Change(summary, old, new, self._images)
