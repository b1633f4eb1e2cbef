"""The edits of an index. Each says what changes, and `changes.make` does the rest."""

import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path

from fewvit.answering.snapshot import require_build
from fewvit.encoders.ensemble import Embedded
from fewvit.errors import FewvitError, StateError, complain, listing, log, plural
from fewvit.gallery.changes import Change, Draft, Ready, commit, make
from fewvit.gallery.lookup import Wanted, find_photos
from fewvit.gallery.naming import Namer, name_of
from fewvit.images.decoding import short
from fewvit.store import history
from fewvit.store.connection import compact, reading
from fewvit.store.memories import read_exposure, write_trials
from fewvit.store.reader import Reader
from fewvit.store.schema import ClassRow, Photo
from fewvit.store.writer import Writer


def add(path: Path, label: str, images: Sequence[Embedded], strict: bool = False) -> int:
    namer, hashes = Namer(path, [label]), {image.hash for image in images}

    def plan(reader: Reader) -> Change:
        require_build(path, reader.manifest.build, images)
        draft = Draft(reader)
        owner = reader.class_named(label) or draft.new_class(label, namer.vector(reader, label))
        new: dict[str, Embedded] = {}
        for image in images:
            holders = {photo.class_id or 0 for photo in reader.photos_with(image.hash)}
            for other in reader.classes_numbered(holders - {owner.id})[:1]:
                complain(
                    f"{image.caption or 'An image'} is also enrolled as {other.label!r}. If that "
                    "is wrong, drop it there.",
                    strict,
                )
            if owner.id not in holders:
                new.setdefault(image.hash, image)
        for image in new.values():
            draft.add(image, owner.id, "hand")
        draft.drop(photo for photo in reader.photos("inbox") if photo.hash in hashes)
        return draft.change(f"add {plural(len(new), 'photo')} to {label!r}")

    return len(make(path, plan).images)


def remove(path: Path, label: str) -> None:
    def plan(reader: Reader) -> Change:
        draft = Draft(reader)
        draft.drop(reader.photos_of(reader.require_class(label)))
        return draft.change(f"remove {label!r}")

    make(path, plan)


def drop(path: Path, wanted: Sequence[Wanted]) -> int:
    def plan(reader: Reader) -> Change:
        draft = Draft(reader)
        draft.drop(photos := find_photos(reader, wanted))
        return draft.change(f"drop {plural(len(photos), 'photo')}")

    change = make(path, plan)
    warn_of_emptied(change.emptied)
    return len(change.old.of("enrolled"))


def move(path: Path, label: str, wanted: Sequence[Wanted]) -> int:
    with reading(path) as reader:
        find_photos(reader, wanted)  # Before the text tower is loaded for nothing.
        is_new = reader.class_named(label) is None
        alike = difflib.get_close_matches(label, reader.some_labels(), n=1) if is_new else []
    namer, moved = Namer(path, [label]), 0

    def plan(reader: Reader) -> Change:
        nonlocal moved
        draft = Draft(reader)
        owner = reader.class_named(label) or draft.new_class(label, namer.vector(reader, label))
        moved = _move(reader, draft, find_photos(reader, wanted), owner)
        return draft.change(f"move {plural(moved, 'photo')} to {label!r}")

    change = make(path, plan)
    warn_of_emptied(change.emptied)
    if is_new:
        hint = f" If you meant {alike[0]!r}, undo this edit." if alike else ""
        log.warning(f"{label!r} is a new class.{hint}")
    return moved


def merge(path: Path, source: str, target: str) -> None:
    lost: dict[str, str] = {}

    def plan(reader: Reader) -> Change:
        nonlocal lost
        giver, taker = reader.require_class(source), reader.require_class(target)
        if giver == taker:
            raise FewvitError(f"{source!r} cannot be merged with itself. Name two classes.")
        merged = taker.with_mapping(giver.mapping | taker.mapping)
        lost = dict(giver.mapping.items() - merged.mapping.items())
        draft, named_by = Draft(reader), taker if name_of(merged) == name_of(taker) else giver
        draft.put_class(merged._replace(name_vector=named_by.name_vector))
        draft.heirs[giver.id] = taker.id
        _move(reader, draft, reader.photos_of(giver), taker)
        return draft.change(f"merge {source!r} into {target!r}")

    make(path, plan)
    if lost:
        pairs = listing([f"{key}={value}" for key, value in sorted(lost.items())])
        log.warning(f"{target!r} keeps its own data, and not what {source!r} had: {pairs}.")


def _move(reader: Reader, draft: Draft, photos: Sequence[Photo], owner: ClassRow) -> int:
    """A class holds each image once, so a photo that `owner` has already is dropped instead."""
    moving = [photo for photo in photos if photo.class_id != owner.id]
    held = {(photo.hash, photo.box): photo for photo in reader.photos_of(owner)}
    for photo in sorted(moving, key=lambda photo: photo.origin != "hand"):
        if (twin := held.get((photo.hash, photo.box))) is None:
            held[photo.hash, photo.box] = photo
            draft.alter(photo, photo._replace(class_id=owner.id))
            continue
        draft.drop([photo])
        if photo.origin == "hand" and twin.origin != "hand":  # Or a sync could prune it.
            held[photo.hash, photo.box] = protected = twin._replace(origin="hand")
            draft.alter(twin, protected)
    return len(moving)


def rename(path: Path, old: str, new: str) -> None:
    with reading(path) as reader:
        name = name_of(reader.require_class(old)._replace(label=new))
    namer = Namer(path, [new] if name == new else [])

    def plan(reader: Reader) -> Change:
        owner, draft = reader.require_class(old), Draft(reader)
        if new != old and reader.class_named(new):
            raise FewvitError(
                f"The index already has a class {new!r}. Choose another name, or join the two "
                "with `fewvit index merge`."
            )
        draft.put_class(namer.named(reader, owner, owner._replace(label=new)))
        return draft.change(f"rename {old!r} to {new!r}")

    make(path, plan)


def set_data(path: Path, label: str, data: Mapping[str, str]) -> dict[str, str]:
    """An empty value takes its key away. Return all that the class has now."""

    def altered(row: ClassRow) -> ClassRow:
        return row.with_mapping({k: value for k, value in {**row.mapping, **data}.items() if value})

    with reading(path) as reader:
        row = reader.require_class(label)
    namer = Namer(path, names={name_of(altered(row))} - {name_of(row)})

    def plan(reader: Reader) -> Change:
        nonlocal row
        row, draft = reader.require_class(label), Draft(reader)
        draft.put_class(namer.named(reader, row, altered(row)))
        return draft.change(f"set {listing(list(data), 5)} of {label!r}")

    make(path, plan)
    return altered(row).mapping


def refit(path: Path) -> None:
    make(path, lambda reader: Change(refit=True))


def warn_of_emptied(labels: Sequence[str]) -> None:
    if labels:
        log.warning(
            "Removed each class that has no photo left, with its data and calibration photos: "
            f"{listing([repr(label) for label in labels])}. To keep those, use `fewvit index "
            "merge` or `rename` instead."
        )


def undo(path: Path, expected: int | None) -> str:
    """Return the summary of the edit that it took back."""

    def plan(reader: Reader) -> Change:
        if not (ids := reader.edit_ids()):
            raise StateError(
                f"There is nothing to undo in {path}. An index remembers its last "
                f"{history.MOST_EDITS} edits since it was built or rebuilt."
            )
        if expected not in (None, (last := reader.edit(ids[-1])).id):
            raise StateError(
                f"Nothing was undone, because the last edit is now another: {last.summary}."
            )
        before, after = history.rows_of(reader, last)
        return Change(last.summary, after, before, refit=after.rates is not None, undoes=last)

    return make(path, plan).summary


def forget(path: Path) -> int:
    """Erase what is left of the photos that are not enrolled. Return how many the history held."""
    with reading(path) as reader:
        fit = reader.manifest.fit
    if fit and fit.edits:  # A compressed index still has their codes.
        make(path, lambda reader: Change(refit=True))
    erased = 0

    def prepare() -> Ready:
        nonlocal erased
        with reading(path) as reader:
            reader.require_intact()
            revision, erased = reader.revision, reader.count("dropped")
            if trials := read_exposure(reader).trials:
                enrolled = {short(photo.hash) for photo in reader.photos()}
                trials = [trial.of_only(enrolled) for trial in trials]

        def write(writer: Writer) -> None:
            history.forget_all(writer)
            write_trials(writer, trials)

        return Ready(revision, [write])

    commit(path, prepare)
    compact(path)
    return erased
