"""The last edits, kept so that they can be taken back.

A photo that an edit took out has the role `dropped`, and keeps its vectors and pictures for as long
as that edit is remembered. The rows that the edit replaced are in its own row.
"""

import base64
import json
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from fewvit.calibration.calibration import Rates
from fewvit.store.reader import Reader
from fewvit.store.schema import ClassRow, Edit, Photo, Role
from fewvit.store.writer import Writer

MOST_EDITS = 20
MOST_BYTES = 256 * 2**20  # The last edit is remembered whatever its size.


@dataclass(frozen=True)
class Rows:
    """The part of an index that an edit touches, before it or after it."""

    classes: Sequence[ClassRow] = ()
    photos: Sequence[Photo] = ()
    rates: Rates | None = None

    def of(self, role: Role) -> list[Photo]:
        return [photo for photo in self.photos if photo.role == role]


def exchange(writer: Writer, old: Rows, new: Rows) -> None:
    writer.delete_numbered("classes", [row.id for row in old.classes])
    for row in new.classes:
        writer.add_class(row)
    writer.delete_photos(old.photos)
    for photo in new.photos:
        writer.add_photo(photo)
    if new.rates != old.rates:
        writer.update(rates=new.rates)


def remember(writer: Writer, summary: str, before: Rows, after: Rows) -> None:
    staying = {photo.id for photo in after.photos}
    for photo in before.photos:
        if photo.id not in staying:
            writer.add_photo(photo._replace(role="dropped"))
    undo = {
        "classes": {
            "before": [[*row, base64.b64encode(name).decode()] for *row, name in before.classes],
            "after": [row.id for row in after.classes],
        },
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
    classes = [ClassRow._make([*row, base64.b64decode(n)]) for *row, n in undo["classes"]["before"]]
    old_rates, rates = (stored and Rates(**stored) for stored in undo["rates"])
    after = reader.classes_numbered(undo["classes"]["after"])
    return (
        Rows(classes, list(map(Photo._make, undo["photos"]["before"])), old_rates),
        Rows(after, reader.photos_numbered(undo["photos"]["after"]), rates),
    )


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
