"""An edit in the making. It is told what becomes of each photo, and keeps the classes in step."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property

from fewvit.calibration.folds import Exposure
from fewvit.encoders.embedding import Embedded
from fewvit.gallery.changes import Change
from fewvit.gallery.photos import Origin, photo_of
from fewvit.store.history import Rows
from fewvit.store.networks import read_exposure
from fewvit.store.reader import Reader
from fewvit.store.schema import ClassRow, Photo


class Draft:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._classes: dict[int, ClassRow] = {}  # New or altered.
        self._heirs: dict[int, int] = {}  # Which class takes over another's calibration photos.
        self._old: list[Photo] = []
        self._new: list[Photo] = []
        self._inbox: list[Photo] = []  # Those that leave it.
        self._images: list[Embedded] = []
        self._next_class, self._next_photo = reader.next_id("classes"), reader.next_id("photos")

    def new_class(self, label: str, name_vector: bytes) -> ClassRow:
        self.put_class(row := ClassRow(self._next_class, label, extra=name_vector))
        self._next_class += 1
        return row

    def put_class(self, row: ClassRow) -> None:
        self._classes[row.id] = row

    def bequeath(self, source: int, heir: int) -> None:
        self._heirs[source] = heir

    def add(self, image: Embedded, class_id: int, origin: Origin) -> None:
        self._new.append(photo_of(image, self._next_photo, class_id, origin, self._exposure))
        self._images.append(image)
        self._next_photo += 1

    def drop(self, photos: Iterable[Photo]) -> None:
        self._old += photos

    def take_from_inbox(self, photos: Iterable[Photo]) -> None:
        self._inbox += photos

    def alter(self, photo: Photo, altered: Photo) -> None:
        if altered != photo:
            self._old.append(photo)
            self._new.append(altered)

    def change(self, summary: str) -> Change:
        """A class that is left with no photo goes, and its calibration photos with it."""
        growth = Counter(photo.class_id or 0 for photo in self._new)
        growth.subtract(photo.class_id or 0 for photo in self._old)
        existing = self._reader.next_id("classes")
        touched = [number for number in growth.keys() | self._classes.keys() if number < existing]
        before = self._reader.classes_numbered(touched)
        rows = {row.id: row for row in before} | self._classes
        counted = [row._replace(photos=row.photos + growth[row.id]) for row in rows.values()]
        after = [row for row in counted if row.photos]
        if set(before) == set(after) and not self._old and not self._inbox:
            return Change()
        gone = rows.keys() - {row.id for row in after}
        orphans = [p for p in self._reader.probes() if p.class_id in gone] if gone else []
        adopted = [
            probe._replace(class_id=heir)
            for probe in orphans
            if (heir := self._heirs.get(probe.class_id or 0))
        ]
        old = Rows(before, self._old, orphans, inbox=self._inbox)
        return Change(summary, old, Rows(after, self._new, adopted), self._images)

    @cached_property
    def _exposure(self) -> Exposure:
        return read_exposure(self._reader)
