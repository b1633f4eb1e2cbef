"""The last edits, kept so that they can be taken back.

A photo that an edit took out has the role `dropped`, and keeps its vectors and pictures for as long
as that edit is remembered. The rows that the edit replaced are in its own row.
"""

import base64
import json
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from fewvit.calibration.calibration import Rates
from fewvit.store.reader import Reader
from fewvit.store.schema import DROPPED, ClassRow, Correction, Edit, Photo, Role
from fewvit.store.writer import Writer

MOST_EDITS = 20
MOST_BYTES = 256 * 2**20  # The last edit is remembered whatever its size.


@dataclass(frozen=True)
class Rows:
    """The part of an index that an edit touches, before it or after it."""

    classes: Sequence[ClassRow] = ()
    photos: Sequence[Photo] = ()
    rates: Rates | None = None
    corrections: Sequence[Correction] = ()

    def of(self, role: Role) -> list[Photo]:
        return [photo for photo in self.photos if photo.role == role]


def exchange(writer: Writer, old: Rows, new: Rows) -> None:
    writer.delete_classes(old.classes)
    for row in new.classes:
        writer.add_class(row)
    writer.delete_photos(old.photos)
    for photo in new.photos:
        writer.add_photo(photo)
    writer.delete_numbered("corrections", [row.id for row in old.corrections])
    for correction in new.corrections:
        writer.add_correction(correction)
    if new.rates != old.rates:
        writer.update(rates=new.rates)


def remember(writer: Writer, summary: str, before: Rows, after: Rows) -> None:
    staying = {photo.id for photo in after.photos}
    for photo in before.photos:
        if photo.id not in staying:
            writer.add_photo(photo._replace(role=DROPPED.get(photo.role, "dropped")))
    undo = {
        "classes": {"before": _packed(before.classes), "after": [row.id for row in after.classes]},
        "corrections": {"before": before.corrections, "after": [r.id for r in after.corrections]},
        "photos": {"before": before.photos, "after": sorted(staying)},
        "rates": [side.rates and asdict(side.rates) for side in (before, after)],
    }
    writer.add_edit(Edit(writer.next_id("history"), int(time.time()), summary, json.dumps(undo)))
    for oldest in writer.edit_ids()[:-1]:
        if writer.count("history") <= MOST_EDITS and writer.history_bytes() <= MOST_BYTES:
            break
        writer.sweep(forget(writer, writer.edit(oldest)))


def rows_of(reader: Reader, edit: Edit) -> tuple[Rows, Rows]:
    """Return what the last edit touched, before it and after it."""
    undo = json.loads(edit.undo)
    classes, photos, corrections = undo["classes"], undo["photos"], undo["corrections"]
    old_rates, rates = (stored and Rates(**stored) for stored in undo["rates"])
    before = Rows(
        _unpacked(classes["before"]),
        list(map(Photo._make, photos["before"])),
        old_rates,
        list(map(Correction._make, corrections["before"])),
    )
    return before, Rows(
        reader.classes_numbered(classes["after"]),
        reader.photos_numbered(photos["after"]),
        rates,
        reader.corrections_numbered(corrections["after"]),
    )


def past_classes(reader: Reader) -> list[ClassRow]:
    """Return every row that an undo could bring back."""
    undos = (json.loads(reader.edit(number).undo) for number in reader.edit_ids())
    return [row for undo in undos for row in _unpacked(undo["classes"]["before"])]


def rewrite_past_classes(writer: Writer, rewritten: Callable[[ClassRow], ClassRow]) -> None:
    for edit in map(writer.edit, writer.edit_ids()):
        classes = (undo := json.loads(edit.undo))["classes"]
        classes["before"] = _packed(map(rewritten, _unpacked(classes["before"])))
        writer.delete_numbered("history", [edit.id])
        writer.add_edit(edit._replace(undo=json.dumps(undo)))


def _packed(classes: Iterable[ClassRow]) -> list[list[Any]]:
    return [[*row, base64.b64encode(name).decode(), by_name] for *row, name, by_name in classes]


def _unpacked(classes: Iterable[list[Any]]) -> list[ClassRow]:
    rows = (ClassRow(*values) for values in classes)
    return [row._replace(name_vector=base64.b64decode(row.name_vector)) for row in rows]


def forget(writer: Writer, edit: Edit) -> list[Photo]:
    """Delete an edit. Return the photos that it had dropped, for a `sweep`."""
    photos = json.loads(edit.undo)["photos"]
    dropped = writer.photos_numbered({row[0] for row in photos["before"]} - {*photos["after"]})
    writer.delete_photos(dropped)
    writer.delete_numbered("history", [edit.id])
    return dropped


def forget_all(writer: Writer) -> None:
    for edit_id in writer.edit_ids():
        writer.sweep(forget(writer, writer.edit(edit_id)))
