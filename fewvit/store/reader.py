"""Reading one revision. Every row is checked, and so is that none is missing."""

import hashlib
import json
import math
import sqlite3
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from fewvit.errors import MissingError, suggest
from fewvit.store.manifest import Manifest
from fewvit.store.schema import (
    FORMAT,
    ClassRow,
    DamageError,
    Edit,
    Photo,
    Picture,
    Reference,
    checksum,
)
from fewvit.threads import in_threads

Record = TypeVar("Record")
Numbered = TypeVar("Numbered", ClassRow, Edit, Photo, Reference)
IN_LIST = "IN (SELECT value FROM json_each(?))"


class Page(NamedTuple):
    """A stretch of a list, after a search that ignores case."""

    search: str
    limit: int
    offset: int


class Reader:
    """It lives as long as its transaction, and so do the iterators that it returns."""

    format = FORMAT
    checksummed = True

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._looked_up = ["classes", "photos"]

    @cached_property
    def revision(self) -> str:
        """A name that every write changes."""
        return self._one("SELECT value FROM meta WHERE key = 'revision'")

    @cached_property
    def manifest(self) -> Manifest:
        for _, text in self._select(lambda *row: row, "meta", "key = 'manifest'"):
            return Manifest.loads(text)
        raise DamageError("it has no manifest")

    def require_intact(self) -> None:
        """Check SQLite's lookup trees. A row that one has lost would pass for absent."""
        for table in self._looked_up:
            if (verdict := self._one(f"PRAGMA integrity_check({table})")) != "ok":
                raise DamageError(" ".join(str(verdict).split())[:200])

    def count(self, table: str) -> int:
        return self.manifest.ledger.rows.get(table, 0)

    def next_id(self, table: str) -> int:
        return self.manifest.ledger.last_ids.get(table, 0) + 1

    def classes(self) -> Iterator[ClassRow]:
        return self._whole(ClassRow, "classes")

    def classes_numbered(self, ids: Collection[int]) -> list[ClassRow]:
        return self._numbered(ClassRow, "classes", ids)

    def count_classes_under(self, photos: int) -> int:
        return self._one(f"SELECT count(*) FROM {self._source('classes')} WHERE photos < ?", photos)

    def class_named(self, label: str) -> ClassRow | None:
        rows = list(self._select(ClassRow, "classes", "label = ?", label))
        self._require(all(row.label == label for row in rows), "classes")
        return rows[0] if rows else None

    def require_class(self, label: str) -> ClassRow:
        if (found := self.class_named(label)) is None:
            hint = suggest(label, self.some_labels())
            raise MissingError(f"The index has no class {label!r}. {hint}")
        return found

    def some_labels(self) -> list[str]:
        """Return as many as can be searched for a near match in a moment."""
        return [row.label for row in self._select(ClassRow, "classes", "1 LIMIT 10000")]

    def page_of_classes(
        self, page: Page, label: str | None, fewer_than: int | None
    ) -> tuple[list[ClassRow], int]:
        """Return some classes in order of label, and how many match. It searches their data too."""
        filters = {
            "label = ?": label,
            "photos < ?": fewer_than,
            "mentions(?, label, data)": _folded(page.search) or None,
        }
        return self._page(ClassRow, "classes", filters, "label", page)

    def page_of_photos(self, page: Page, owner: ClassRow | None) -> tuple[list[Photo], int]:
        """Return some photos in order of id, and how many match. It searches their paths."""
        filters = {
            "class = ?": owner and owner.id,
            "mentions(?, path, '{}')": _folded(page.search) or None,
        }
        return self._page(Photo, "photos", filters, "id", page)

    def photos(self) -> Iterator[Photo]:
        return self._whole(Photo, "photos")

    def photos_of(self, owner: ClassRow) -> list[Photo]:
        photos = list(self._select(Photo, "photos", "class = ?", owner.id))
        own = {photo.id for photo in photos if photo.class_id == owner.id}
        self._require(len(photos) == len(own) == owner.photos, "photos")
        return photos

    def photos_with(self, content: str) -> list[Photo]:
        """Find an image, by its hash, in every class that has it."""
        return list(self._select(Photo, "photos", "hash = ?", content))

    def photos_numbered(self, ids: Collection[int], table: str = "photos") -> list[Photo]:
        return self._numbered(Photo, table, ids) if ids else []

    def photos_among(self, ids: Collection[int], table: str = "photos") -> list[Photo]:
        """As `photos_numbered`, for ids that may belong to none."""
        if not self.count(table):
            return []
        return list(self._select(Photo, table, f"id {IN_LIST}", json.dumps(list(ids))))

    def dropped(self) -> Iterator[Photo]:
        return self._whole(Photo, "dropped") if self.count("dropped") else iter(())

    def count_photos_after(self, photo_id: int) -> int:
        return self._one("SELECT count(*) FROM photos WHERE id > ?", photo_id)

    def probes(self) -> Iterator[Photo]:
        return self._whole(Photo, "probes")

    def inbox(self) -> Iterator[Photo]:
        return self._whole(Photo, "inbox") if self.count("inbox") else iter(())

    def has_met(self, content: str) -> bool:
        """Whether an image is enrolled, in the inbox, or left that in a remembered edit."""
        if self.photos_with(content):
            return True
        query = "SELECT 1 FROM {} WHERE id < 0 AND hash = ?"
        tables = [table for table in ("inbox", "dropped") if self.count(table)]
        return any(self._one(query.format(table), content) for table in tables)

    def thumbnail(self, photo: Photo) -> bytes | None:
        return self._picture(photo, "thumbnail")

    def copy(self, photo: Photo) -> bytes | None:
        """Return the copy that is large enough to embed again, if one was kept."""
        return self._picture(photo, "copy")

    def aliases(self) -> dict[str, str]:
        """Map the hash of each kept copy that is not the original file to its photo's hash."""
        rows = self._select(Picture, "pictures", "kind = 'alias'")
        return {row.data.decode(): row.hash for row in rows}

    def edit_ids(self) -> list[int]:
        """Number the edits that can be taken back, oldest first."""
        if not self.count("history"):
            return []
        ids = [number for (number,) in self._connection.execute("SELECT id FROM history")]
        self._require(len(ids) == self.count("history"), "history")
        return sorted(ids)

    def edit(self, edit_id: int) -> Edit:
        return self._numbered(Edit, "history", [edit_id])[0]

    def history_bytes(self) -> float:
        return self._one(
            """SELECT (SELECT total(length(CAST(undo AS BLOB))) FROM history)
            + (SELECT total(length(embedding) + length(extra)) FROM dropped)
            + (SELECT total(length(data)) FROM pictures WHERE hash IN (SELECT hash FROM dropped))"""
        )

    def references(self) -> Iterator[Reference]:
        return _in_force(self._whole(Reference, "refs"))

    def references_numbered(self, ids: Collection[int]) -> list[Reference]:
        return list(_in_force(self._numbered(Reference, "refs", ids)))

    def references_from(self, first: int) -> list[Reference]:
        return self.references_numbered(range(first, self.count("refs")))

    def references_of(self, owners: Sequence[ClassRow]) -> list[Reference]:
        """Return the references of classes that have one for each photo."""
        ids = {owner.id for owner in owners}
        rows = list(self._select(Reference, "refs", f"class {IN_LIST}", json.dumps(sorted(ids))))
        own = {row.id for row in rows if row.class_id in ids}
        self._require(len(rows) == len(own) == sum(owner.photos for owner in owners), "refs")
        return rows

    def blob(self, name: str) -> bytes:
        """Return the named bytes, or none if there never were any."""
        query = "SELECT CAST(data AS BLOB) FROM blobs WHERE name = ? ORDER BY part"
        rows = self._connection.execute(query, [name])
        parts = list(in_threads(_hashed, (data or b"" for (data,) in rows)))
        if [sha256 for sha256, _ in parts] != self.manifest.ledger.blobs.get(name, []):
            raise DamageError(f"its {name} does not match its checksum")
        return b"".join(data for _, data in parts)

    def description(self, name: str) -> dict[str, Any]:
        """Return what the `model` or the `head` wrote of itself."""
        return json.loads(self.blob(f"{name}.json"))

    def _picture(self, photo: Photo, kind: str) -> bytes | None:
        where = "hash = ? AND box = ? AND kind = ?"
        found = list(self._select(Picture, "pictures", where, photo.hash, photo.box, kind))
        return found[0].data if found else None

    def _one(self, query: str, *values: Any) -> Any:
        row = self._connection.execute(query, values).fetchone()
        return row[0] if row else None

    def _salt(self, table: str) -> str:
        """A row is valid only in its own table, and a reference only under its own fit."""
        fit = self.manifest.fit if table == "refs" else None
        return fit.id if fit else table

    def _select(
        self, record: Callable[..., Record], table: str, where: str, *values: Any
    ) -> Iterator[Record]:
        salt = self._salt(table)
        for *row, stored in self._connection.execute(
            f"SELECT * FROM {table} WHERE {where}", values
        ):
            if checksum(salt, row) != stored:
                raise DamageError(f"a row of its {table} does not match its checksum")
            yield record(*row)

    def _source(self, table: str) -> str:
        """Return the SQL that stands for a table."""
        return table

    def _page(
        self,
        record: type[Numbered],
        table: str,
        filters: Mapping[str, Any],
        order: str,
        page: Page,
    ) -> tuple[list[Numbered], int]:
        """`filters` maps conditions to their values. One with None does not apply."""
        self._connection.create_function("mentions", 3, _mentions, deterministic=True)
        used: dict[str, Any] = {sql: value for sql, value in filters.items() if value is not None}
        matching = f"FROM {self._source(table)} WHERE {' AND '.join(['1', *used])}"
        total = self.count(table)
        if used:
            total = self._one(f"SELECT count(*) {matching}", *used.values())
        some = f"id IN (SELECT id {matching} ORDER BY {order} LIMIT ? OFFSET ?) ORDER BY {order}"
        limit, offset = min(page.limit, total), min(page.offset, total)
        rows = list(self._select(record, table, some, *used.values(), limit, offset))
        self._require(len(rows) == min(limit, total - offset), table)
        return rows, total

    def _whole(self, record: type[Numbered], table: str) -> Iterator[Numbered]:
        count, last = 0, -math.inf
        for row in self._select(record, table, "1 ORDER BY id"):
            self._require(row.id > last, table)
            count, last = count + 1, row.id
            yield row
        self._require(count == self.count(table), table)

    def _numbered(self, record: type[Numbered], table: str, ids: Collection[int]) -> list[Numbered]:
        wanted = sorted(set(ids))
        rows = list(self._select(record, table, f"id {IN_LIST} ORDER BY id", json.dumps(wanted)))
        self._require([row.id for row in rows] == wanted, table)
        return rows

    def _require(self, holds: bool, table: str) -> None:
        if not holds:
            raise DamageError(f"rows of its {table} are missing or misplaced")


def _mentions(folded: str, name: str, data: str) -> bool:
    texts = [name] if data == "{}" else [name, *json.loads(data).values()]
    return folded in _folded("\0".join(texts))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _hashed(data: bytes) -> tuple[str, bytes]:
    return hashlib.sha256(data).hexdigest(), data


def _in_force(references: Iterable[Reference]) -> Iterator[Reference]:
    return (reference for reference in references if reference.class_id is not None)
