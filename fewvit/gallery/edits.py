"""The edits of an index. Each says what changes, and `changes.make` does the rest."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, product
from pathlib import Path

from fewvit.answering.snapshot import require_build
from fewvit.encoders.ensemble import Embedded
from fewvit.errors import FewvitError, StateError, listing, log, plural
from fewvit.gallery.changes import Change, make
from fewvit.gallery.draft import Draft
from fewvit.gallery.health import warn_of_idle_pile
from fewvit.gallery.lookup import Wanted, find_photos
from fewvit.gallery.naming import Namer, name_of
from fewvit.gallery.originals import name_each
from fewvit.gallery.photos import BY_HAND, NewScene
from fewvit.store import history
from fewvit.store.connection import reading
from fewvit.store.reader import Reader
from fewvit.store.schema import SCENES, ClassRow, Edit, Photo, Role, fingerprint
from fewvit_episodes.sampler import positions

UNENROLLED: tuple[Role, ...] = ("calibration", "inbox", "unlabelled")

Sort = Callable[[Reader], Sequence[Embedded]]  # Gives the images with their labels of the moment.


def add(
    path: Path,
    images: Sequence[Embedded],
    sort: Sort | None = None,
    scenes: Sequence[NewScene] = (),
) -> int:
    """Enrol images under their labels, or where `sort` sends them. An enrolled one is moved."""
    namer = Namer(path, {image.label for image in images})

    def plan(reader: Reader) -> Change:
        require_build(path, reader.manifest.build, images)
        draft, chosen = Draft(reader), sort(reader) if sort else images
        distinct = {image.hash: image for image in reversed(chosen)}  # The first of equals wins.
        by_label = positions(image.label for image in chosen)
        count = 0
        for label, rows in by_label.items():
            own = [chosen[row] for row in rows if distinct[chosen[row].hash] is chosen[row]]
            count += enrol(reader, draft, own, class_for(reader, draft, namer, label))
        add_scenes(reader, draft, scenes)
        target = repr(*by_label) if len(by_label) == 1 else plural(len(by_label), "class")
        return draft.change(f"add {plural(count, 'photo')} to {target}")

    return make(path, plan).arrivals


def enrol(
    reader: Reader,
    draft: Draft,
    images: Sequence[Embedded],
    owner: ClassRow,
    scene: Photo | None = None,
) -> int:
    """Write down that the class gets these images, which may be boxes of a `scene`."""
    enrolled = {image.hash: reader.photos_with(image.hash) for image in images}
    new = [image for image in images if not enrolled[image.hash]]
    for image in new:
        draft.add(image, owner.id, scene=scene)
        draft.drop(reader.photos_with(image.hash, "inbox"))
    back = {fingerprint(image.hash) for image in new}
    for correction in [each for each in draft.corrections.values() if each.hash in back]:
        del draft.corrections[correction.id]
    return len(new) + _move(reader, draft, [p for own in enrolled.values() for p in own], owner)


def add_name(path: Path, label: str) -> None:
    """Have a class answer by its name, for as long as it has no photos."""
    namer = Namer(path, [label])

    def plan(reader: Reader) -> Change:
        draft = Draft(reader)
        draft.put_class(class_for(reader, draft, namer, label)._replace(by_name=1))
        return draft.change(f"add the name {label!r}")

    make(path, plan)


def add_unlabelled(path: Path, images: Sequence[Embedded]) -> int:
    def plan(reader: Reader) -> Change:
        require_build(path, reader.manifest.build, images)
        count = (draft := Draft(reader)).add_unlabelled(images)
        return draft.change(f"add {plural(count, 'unlabelled photo')}")

    added = len(make(path, plan).new.photos)
    warn_of_idle_pile(path)
    return added


def drop_unlabelled(path: Path) -> int:
    def plan(reader: Reader) -> Change:
        (draft := Draft(reader)).drop(reader.photos("unlabelled"))
        return draft.change(f"drop {plural(reader.count('unlabelled'), 'unlabelled photo')}")

    return len(make(path, plan).old.photos)


def add_scenes(reader: Reader, draft: Draft, scenes: Sequence[NewScene]) -> int:
    """Write down those that the index lacks. Return how many."""
    new = {scene.image.hash: scene for scene in scenes}
    for known in reader.scenes() if new else ():
        if (scene := new.pop(known.hash, None)) and scene.role == "scene":
            draft.alter(known, known._replace(role="scene"))
    for scene in new.values():
        draft.add_scene(scene)
    return len(new)


def class_for(reader: Reader, draft: Draft, namer: Namer, label: str) -> ClassRow:
    return reader.class_named(label) or draft.new_class(label, namer.vector(reader, label))


def remove(path: Path, label: str) -> None:
    def plan(reader: Reader) -> Change:
        draft, row = Draft(reader), reader.require_class(label)
        draft.keep_out(reader.photos_of(row))
        draft.drop_emptied_scenes()
        draft.remove_class(row)
        return draft.change(f"remove {label!r}")

    make(path, plan)


def drop(path: Path, wanted: Sequence[Wanted]) -> int:
    """A photo leaves the calibration, the pile and the inbox too, so that `forget` reaches it.

    A scene takes its boxes along.
    """

    def plan(reader: Reader) -> Change:
        draft, photos = Draft(reader), find_photos(reader, wanted, (*UNENROLLED, *SCENES))
        scenes = {
            p
            for photo, role in product(photos, SCENES)
            for p in reader.photos_with(photo.hash, role)
        }
        boxes = chain.from_iterable(reader.boxes_in(scenes).values())
        draft.keep_out(sorted({*scenes, *boxes, *(p for p in photos if p.role == "enrolled")}))
        draft.drop_emptied_scenes()
        for photo, role in product(photos, UNENROLLED):
            draft.drop(reader.photos_with(photo.hash, role))
        return draft.change(f"drop {plural(len(photos), 'photo')}")

    gone = make(path, plan).old
    return len(gone.of("enrolled")) or len({photo.hash for photo in gone.photos})


def move(path: Path, label: str, wanted: Sequence[Wanted]) -> int:
    with reading(path) as reader:
        find_photos(reader, wanted)  # Before the text tower is loaded for nothing.
        is_new = reader.class_named(label) is None
        alike = difflib.get_close_matches(label, reader.some_labels(), n=1) if is_new else []
    namer, moved = Namer(path, [label]), 0

    def plan(reader: Reader) -> Change:
        nonlocal moved
        draft = Draft(reader)
        owner = class_for(reader, draft, namer, label)
        moved = _move(reader, draft, find_photos(reader, wanted), owner)
        return draft.change(f"move {plural(moved, 'photo')} to {label!r}")

    make(path, plan)
    if is_new:
        hint = f" If you meant {alike[0]!r}, undo this edit." if alike else ""
        log.warning(f"{label!r} is a new class.{hint}")
    return moved


def merge(path: Path, source: str, target: str) -> None:
    def plan(reader: Reader) -> Change:
        giver, taker = reader.require_class(source), reader.require_class(target)
        if giver == taker:
            raise FewvitError(f"{source!r} cannot be merged with itself. Name two classes.")
        draft = Draft(reader)
        _retire_label(reader, draft, giver)
        draft.join(giver, taker)
        _move(reader, draft, reader.photos_of(giver), taker)
        return draft.change(f"merge {source!r} into {target!r}")

    make(path, plan)


def _move(reader: Reader, draft: Draft, photos: Sequence[Photo], owner: ClassRow) -> int:
    """A class holds each image once, so a photo that `owner` has already is dropped instead."""
    if not (moving := {photo.id: photo for photo in photos if photo.class_id != owner.id}):
        return 0
    held = {photo.hash: photo for photo in reader.photos_of(owner)}
    for photo in sorted(moving.values(), key=lambda photo: photo.origin != "hand"):
        if (twin := held.get(photo.hash)) is None:
            held[photo.hash] = photo
            draft.alter(photo, photo._replace(class_id=owner.id))
            continue
        draft.keep_out([photo])
        if photo.origin == "hand" and twin.origin != "hand":  # Or a sync could prune it.
            held[photo.hash] = protected = twin._replace(origin="hand")
            draft.alter(twin, protected)
    return len(moving)


def rename(path: Path, old: str, new: str) -> None:
    with reading(path) as reader:
        name = name_of(reader.require_class(old)._replace(label=new))
    namer = Namer(path, names=[new] if name == new != old else [])

    def plan(reader: Reader) -> Change:
        owner, namesake, draft = reader.require_class(old), reader.class_named(new), Draft(reader)
        if new == old:
            return Change()
        if namesake and namesake.answers:
            raise FewvitError(
                f"The index already has a class {new!r}. Choose another name, or join the two "
                "with `fewvit index merge`."
            )
        _retire_label(reader, draft, owner)
        draft.put_class(namer.named(reader, owner, owner._replace(label=new)))
        if namesake:
            draft.join(namesake, owner)
        return draft.change(f"rename {old!r} to {new!r}")

    make(path, plan)


def _retire_label(reader: Reader, draft: Draft, row: ClassRow) -> None:
    """Whatever its sources file under this label from now on still joins the class."""
    for source in {photo.source for photo in reader.photos_of(row)} or {BY_HAND.id}:
        draft.correct(source, row.label, None, row.id)


def set_data(path: Path, label: str, data: Mapping[str, str]) -> dict[str, str]:
    """An empty value takes its key away. Return all that the class has now.

    Under `--names`, a description is enough for a class to answer, and so to begin one.
    """

    def class_of(reader: Reader) -> ClassRow:
        if data.get("description") and reader.manifest.build.text_tower:
            return (reader.class_named(label) or ClassRow(0, label))._replace(by_name=1)
        return reader.require_class(label)

    def altered(row: ClassRow) -> ClassRow:
        return row.with_mapping({k: value for k, value in {**row.mapping, **data}.items() if value})

    with reading(path) as reader:
        row = class_of(reader)
    namer = Namer(path, names={name_of(altered(row))} - ({name_of(row)} if row.id else set()))

    def plan(reader: Reader) -> Change:
        nonlocal row
        row, draft = class_of(reader), Draft(reader)
        if row.id:
            draft.put_class(namer.named(reader, row, altered(row)))
        else:
            new = draft.new_class(label, namer.vector(reader, name_of(altered(row))))
            draft.put_class(altered(new)._replace(by_name=1))
        return draft.change(f"set {listing(list(data), 5)} of {label!r}")

    make(path, plan)
    if not row.id:
        log.warning(f"{label!r} is a new class, which is recognised by its description alone.")
    return altered(row).mapping


def refit(path: Path) -> None:
    make(path, lambda reader: Change(refit=True))


def undo(path: Path, expected: int | None) -> str:
    """Return the summary of the edit that it took back."""

    def plan(reader: Reader) -> Change:
        before, after = history.rows_of(reader, last := _last_edit(path, reader, expected))
        if lost := [photo for photo in before.of("enrolled") if not reader.has_vectors(photo)]:
            raise StateError(
                f"Nothing was undone. To take back {last.summary}, the index needs photos that "
                f"were gone when its model was changed:\n  {name_each(lost)}\n"
                "Put them back, and run `fewvit index rebuild`."
            )
        return Change(last.summary, after, before, refit=after.rates is not None, undoes=last)

    return make(path, plan).summary


def _last_edit(path: Path, reader: Reader, expected: int | None) -> Edit:
    ids = reader.edit_ids()
    if expected is not None and expected not in ids:
        raise StateError(
            "Nothing was undone. That edit has been taken back already, or is no longer among the "
            f"last {history.MOST_EDITS}."
        )
    if not ids:
        raise StateError(
            f"There is nothing to undo in {path}. An index remembers its last "
            f"{history.MOST_EDITS} edits."
        )
    if expected not in (None, (last := reader.edit(ids[-1])).id):
        raise StateError(
            f"Nothing was undone, because the last edit is now another: {last.summary}. Only the "
            "last one can be taken back."
        )
    return last
