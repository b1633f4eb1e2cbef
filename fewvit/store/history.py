"""The last edits, kept so that they can be taken back.

A photo that an edit dropped waits in the table `dropped`, with its pictures, for as long as that
edit is remembered. The rest of what it replaced is in the edit's own row.
"""

import base64
import json
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from fewvit.calibration.calibration import Rates
from fewvit.store.reader import Reader
from fewvit.store.schema import ClassRow, Edit, Photo
from fewvit.store.writer import Writer

MOST_EDITS = 20
MOST_BYTES = 256 * 2**20  # The last edit is remembered whatever its size.
UNTOUCHED: dict[str, list[int]] = {"dropped": [], "altered": [], "after": []}


@dataclass(frozen=True)
class Rows:
    """The part of an index that an edit touches, before it or after it."""

    classes: Sequence[ClassRow] = ()
    photos: Sequence[Photo] = ()
    probes: Sequence[Photo] = ()
    rates: Rates | None = None
    inbox: Sequence[Photo] = ()

    @property
    def tables(self) -> dict[str, Sequence[Photo]]:
        return {"photos": self.photos, "probes": self.probes, "inbox": self.inbox}


class Remembered(NamedTuple):
    edit: Edit
    before: Rows
    after: Rows


def exchange(writer: Writer, old: Rows, new: Rows) -> None:
    writer.delete_numbered("classes", [row.id for row in old.classes])
    for row in new.classes:
        writer.add_class(row)
    for table, photos in old.tables.items():
        writer.delete_numbered(table, [photo.id for photo in photos])
        writer.add_photos(table, new.tables[table])
    if new.rates != old.rates:
        writer.update(rates=new.rates)


def remember(writer: Writer, summary: str, before: Rows, after: Rows) -> None:
    undo = {
        "classes": {
            "before": [[*row[:-1], base64.b64encode(row.extra).decode()] for row in before.classes],
            "after": [row.id for row in after.classes],
        },
        "photos": _shelve(writer, before.photos, after.photos),
        "probes": _shelve(writer, before.probes, after.probes),
        "inbox": _shelve(writer, before.inbox, after.inbox),
        "rates": [side.rates and asdict(side.rates) for side in (before, after)],
    }
    writer.add_edit(Edit(writer.next_id("history"), int(time.time()), summary, json.dumps(undo)))
    for oldest in writer.edit_ids()[:-1]:
        if writer.count("history") <= MOST_EDITS and writer.history_bytes() <= MOST_BYTES:
            break
        forget(writer, writer.edit(oldest))


def last_edit(reader: Reader) -> Remembered | None:
    if not (ids := reader.edit_ids()):
        return None
    edit = reader.edit(ids[-1])
    undo = json.loads(edit.undo)
    classes = [
        ClassRow(*fields)._replace(extra=base64.b64decode(extra))
        for *fields, extra in undo["classes"]["before"]
    ]
    old_photos, photos = _unshelve(reader, "photos", undo["photos"])
    old_probes, probes = _unshelve(reader, "probes", undo["probes"])
    old_inbox, inbox = _unshelve(reader, "inbox", undo.get("inbox", UNTOUCHED))
    old_rates, rates = (stored and Rates(**stored) for stored in undo["rates"])
    return Remembered(
        edit,
        Rows(classes, old_photos, old_probes, old_rates, old_inbox),
        Rows(reader.classes_numbered(undo["classes"]["after"]), photos, probes, rates, inbox),
    )


def forget(writer: Writer, edit: Edit) -> None:
    undo = json.loads(edit.undo)
    ids = [each for table in Rows().tables for each in undo.get(table, UNTOUCHED)["dropped"]]
    hashes = [photo.hash for photo in writer.photos_numbered(ids, "dropped")]
    writer.delete_numbered("dropped", ids)
    writer.delete_numbered("history", [edit.id])
    writer.delete_unused_pictures(hashes)


def forget_all(writer: Writer) -> None:
    for edit_id in writer.edit_ids():
        forget(writer, writer.edit(edit_id))


def _shelve(writer: Writer, before: Sequence[Photo], after: Sequence[Photo]) -> dict[str, Any]:
    """An edit never alters a photo's vectors, so one that stays needs no second copy of them."""
    staying = {photo.id for photo in after}
    dropped = [photo for photo in before if photo.id not in staying]
    writer.add_photos("dropped", dropped)
    return {
        "dropped": [photo.id for photo in dropped],
        "altered": [_without_vectors(photo) for photo in before if photo.id in staying],
        "after": sorted(staying),
    }


def _unshelve(reader: Reader, table: str, kept: dict[str, Any]) -> tuple[list[Photo], list[Photo]]:
    after = {photo.id: photo for photo in reader.photos_numbered(kept["after"], table)}
    altered = [after[fields["id"]]._replace(**fields) for fields in kept["altered"]]
    return reader.photos_numbered(kept["dropped"], "dropped") + altered, list(after.values())


def _without_vectors(photo: Photo) -> dict[str, Any]:
    return {name: value for name, value in photo._asdict().items() if not isinstance(value, bytes)}
