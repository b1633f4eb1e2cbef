"""Writing down an edit step by step, to get its `Change`."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property

from fewvit.datasets.reading import require_small_pile
from fewvit.encoders.ensemble import Embedded
from fewvit.errors import listing
from fewvit.gallery.changes import Change
from fewvit.gallery.naming import name_of
from fewvit.gallery.photos import BY_HAND, NewScene, Source, location_of, photo_of
from fewvit.store.history import Rows
from fewvit.store.reader import Reader
from fewvit.store.schema import ClassRow, Correction, Origin, Photo, Role, fingerprint


class Draft:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._classes: dict[int, ClassRow] = {}  # New or altered.
        self._heirs: dict[int, int | None] = {}  # Of the classes that go.
        self._old: dict[int, Photo] = {}
        self._new: dict[int, Photo] = {}
        self._images: dict[int, Embedded] = {}
        self._next_class = reader.next_id("classes")
        self._next_correction = reader.next_id("corrections")
        self._remarks: list[str] = []

    @cached_property
    def corrections(self) -> dict[int, Correction]:
        """All of them by id, as the edit will leave them."""
        return dict(self._stored_corrections)

    def new_class(self, label: str, name_vector: bytes) -> ClassRow:
        self.put_class(row := ClassRow(self._next_class, label, name_vector=name_vector))
        self._next_class += 1
        return row

    def put_class(self, row: ClassRow) -> None:
        self._classes[row.id] = row

    def remove_class(self, row: ClassRow) -> None:
        """Its data and calibration photos go with it. The caller drops its enrolled ones."""
        self._heirs[row.id] = None

    def join(self, giver: ClassRow, taker: ClassRow) -> None:
        """The `taker` gets all that the `giver` has, but the caller moves the enrolled photos."""
        taker = self._classes.get(taker.id, taker)
        given, own = giver.mapping, taker.mapping
        joined = taker.with_mapping(given | own)
        named_by = taker if name_of(joined) == name_of(taker) else giver
        self.put_class(joined._replace(name_vector=named_by.name_vector))
        self._heirs[giver.id] = taker.id
        if keys := sorted(key for key in given.keys() & own.keys() if given[key] != own[key]):
            both = listing([f"{key}={own[key]} and not {key}={given[key]}" for key in keys])
            self._remarks.append(
                f"The data of {giver.label!r} and {taker.label!r} disagree. The class keeps {both}."
            )

    def add(
        self, image: Embedded, class_id: int, source: Source = BY_HAND, scene: Photo | None = None
    ) -> None:
        """A box of a `scene` lies where that does, and is in its group."""
        photo = self._photo_of(image, class_id, source, "enrolled")
        if scene:
            photo = photo._replace(path=scene.path, location=scene.location, group=scene.group)
        self._new[photo.id] = photo

    def add_scene(self, scene: NewScene, source: Source = BY_HAND) -> None:
        photo = self._photo_of(scene.image, None, source, scene.role)
        self._new[photo.id] = photo

    def add_unlabelled(self, images: Iterable[Embedded], replacing: bool = False) -> int:
        """Return how many the pile lacked. `replacing` drops whatever else it has."""
        held = {photo.hash: photo for photo in self._reader.photos("unlabelled")}
        wanted = {image.hash: image for image in images}
        for content, photo in list(held.items()) if replacing else ():
            image = wanted.get(content)
            if not image or (image.path and location_of(image.path)) != photo.location:
                self.drop([held.pop(content)])
        require_small_pile(len(held.keys() | wanted.keys()))
        for content in (new := sorted(wanted.keys() - held.keys())):
            photo = self._photo_of(wanted[content], None, BY_HAND, "unlabelled")
            self._new[photo.id] = photo
        return len(new)

    def _photo_of(self, image: Embedded, class_id: int | None, source: Source, role: Role) -> Photo:
        number = self._reader.next_id("photos") + len(self._images)
        origin: Origin = "hand" if source == BY_HAND else "sync"
        self._images[number] = image
        return photo_of(image, number, class_id, origin, source, role)

    def drop(self, photos: Iterable[Photo]) -> None:
        for photo in photos:
            self._old[photo.id] = photo

    def keep_out(self, photos: Iterable[Photo]) -> None:
        """Drop photos, so that no sync brings them back."""
        for photo in photos:
            self.drop([photo])
            self.correct_photo(photo.source, photo, None)

    def drop_emptied_scenes(self, but_for: Iterable[str] = ()) -> None:
        """A scene goes with its last box, or it would keep what the user meant to be rid of."""
        gone = {p.file_hash for p in self._old.values() if p.box and p.id not in self._new}
        gone -= {photo.file_hash for photo in self._new.values() if photo.box}.union(but_for)
        scenes = (
            scene for content in gone for scene in self._reader.photos_with(content or "", "scene")
        )
        for scene, boxes in self._reader.boxes_in(list(scenes)).items():
            if all(box.id in self._old for box in boxes):
                self.drop([scene])

    def alter(self, photo: Photo, altered: Photo) -> None:
        if altered != photo:
            self._old[photo.id], self._new[photo.id] = photo, altered

    def correct(
        self, source: str | None, label: str, content: str | None, class_id: int | None
    ) -> None:
        """Tell later syncs where a photo belongs, or with no `content` all that has this label."""
        number, hidden = self._next_correction, content and fingerprint(content)
        self.corrections[number] = Correction(number, source, fingerprint(label), hidden, class_id)
        self._next_correction += 1

    def correct_photo(self, source: str | None, photo: Photo, class_id: int | None) -> None:
        number, pixels = self._next_correction, self._reader.pixels(photo)
        self.correct(source, photo.label or "", photo.hash, class_id)
        self.corrections[number] = self.corrections[number]._replace(pixels=pixels)

    def change(self, summary: str) -> Change:
        self._pass_on_to_heirs()
        before, after = self._counted_classes()
        stored = self._stored_corrections
        old = Rows(before, list(self._old.values()), None, _only_in(stored, self.corrections))
        new = Rows(after, list(self._new.values()), None, _only_in(self.corrections, stored))
        touched = old.photos, new.photos, old.corrections, new.corrections
        if set(before) == set(after) and not any(touched):
            return Change()
        staying = {row.id for row in after if row.answers} | self._heirs.keys()
        if emptied := [repr(row.label) for row in before if row.photos and row.id not in staying]:
            self._remarks.append(
                f"No photo is left in {listing(emptied)}. Any data and calibration photos are "
                "kept, and count again once the class has a photo."
            )
        manifest = self._reader.manifest
        answering = sum(row.answers for row in after) - sum(row.answers for row in before)
        if manifest.build.inspector and manifest.classes == 1 and answering > 0:
            self._remarks.append(
                "This index inspects, and takes each class for a product. If you only want photos "
                "named, run `fewvit index rebuild` with --recipe accurate."
            )
        return Change(summary, old, new, self._images, remarks=self._remarks)

    @cached_property
    def _stored_corrections(self) -> dict[int, Correction]:
        return {each.id: each for each in self._reader.corrections()}

    @cached_property
    def _probes(self) -> list[Photo]:
        return list(self._reader.photos("calibration"))

    def _pass_on_to_heirs(self) -> None:
        if not (heirs := self._heirs):
            return
        for probe in self._probes:
            if probe.class_id in heirs:
                self.drop([probe])
                if heir := heirs[probe.class_id]:
                    self.alter(probe, probe._replace(class_id=heir))
        for each in list(self.corrections.values()):
            if each.class_id in heirs:
                self.corrections[each.id] = each._replace(class_id=heirs[each.class_id])
                if not (each.hash or heirs[each.class_id]):
                    del self.corrections[each.id]

    def _counted_classes(self) -> tuple[list[ClassRow], list[ClassRow]]:
        """Return those that the edit touches, before it and after it."""
        growth = Counter(p.class_id or 0 for p in self._new.values() if p.role == "enrolled")
        growth.subtract(p.class_id or 0 for p in self._old.values() if p.role == "enrolled")
        touched = growth.keys() | self._classes.keys() | self._heirs.keys()
        existing = self._reader.next_id("classes")
        before = self._reader.classes_numbered([number for number in touched if number < existing])
        rows = {row.id: row for row in before} | self._classes
        counted = [row._replace(photos=row.photos + growth[row.id]) for row in rows.values()]
        return before, [row for row in counted if row.id not in self._heirs and self._stays(row)]

    def _stays(self, row: ClassRow) -> bool:
        """A class outlasts its photos if it has anything else that a person gave it."""
        if row.answers or row.mapping:
            return True
        return row.id in self._referred_to

    @cached_property
    def _referred_to(self) -> set[int | None]:
        corrected = {each.class_id for each in self.corrections.values()}
        return corrected | {probe.class_id for probe in self._probes}


def _only_in(some: dict[int, Correction], others: dict[int, Correction]) -> list[Correction]:
    return [each for number, each in some.items() if others.get(number) != each]
