"""Writing rows with their checksums, and keeping the ledger true."""

import hashlib
import json
import sqlite3
import uuid
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from fewvit.store.manifest import Fit, Manifest
from fewvit.store.reader import IN_LIST, Reader
from fewvit.store.schema import (
    PHOTO_TABLES,
    ClassRow,
    DamageError,
    Edit,
    Photo,
    Picture,
    Reference,
    checksum,
)

BLOB_PART = 2**24


class Writer(Reader):
    """Nothing that it writes counts until `seal`, and the commit after that."""

    def __init__(self, connection: sqlite3.Connection, manifest: Manifest | None = None) -> None:
        super().__init__(connection)
        if manifest:
            self.manifest = manifest

    def update(self, **parts: Any) -> None:
        """Replace parts of the manifest."""
        self.manifest = replace(self.manifest, **parts)

    def add_class(self, row: ClassRow) -> None:
        self._insert("classes", row)
        self._note_id("classes", row.id)

    def add_photo(self, photo: Photo, table: str = "photos") -> bool:
        """Say whether it is new to its class. The caller keeps the class's count."""
        self._note_id("photos", photo.id)
        return self._insert(table, photo, "INSERT OR IGNORE")

    def add_photos(self, table: str, photos: Iterable[Photo]) -> None:
        for photo in photos:
            if not self.add_photo(photo, table):
                raise DamageError("a photo is both in it and not")

    def add_to_inbox(self, photo: Photo) -> None:
        """Number it down from -1, so as to take no id that an unfinished edit has counted on."""
        self._note_id("inbox", number := self.next_id("inbox"))
        self._insert("inbox", photo._replace(id=-number))

    def add_picture(self, picture: Picture) -> None:
        self._store("pictures", picture, "INSERT OR IGNORE")

    def add_edit(self, edit: Edit) -> None:
        self._insert("history", edit)
        self._note_id("history", edit.id)

    def delete_numbered(self, table: str, ids: Collection[int]) -> None:
        self._delete(table, f"id {IN_LIST}", json.dumps(list(ids)))

    def delete_unused_pictures(self, hashes: Iterable[str]) -> None:
        """Delete these images' pictures, unless a photo in any table still has them."""
        unused = "".join(f" AND hash NOT IN (SELECT hash FROM {table})" for table in PHOTO_TABLES)
        query = f"DELETE FROM pictures WHERE hash {IN_LIST}{unused}"
        self._connection.execute(query, [json.dumps(list(hashes))])

    def replace_references(self, fit: Fit | None, references: Iterable[Reference]) -> None:
        """Their ids must run from 0."""
        self.update(fit=fit)
        self._delete("refs", "1")
        for reference in references:
            self._insert("refs", reference)

    def redo_references(self, class_id: int, vectors: Iterable[bytes]) -> None:
        """Retire a class's references, and number its new ones after all others."""
        for old in list(self._select(Reference, "refs", "class = ?", class_id)):
            self._store("refs", Reference(old.id, None), "REPLACE")
        for vector in vectors:
            self._insert("refs", Reference(self.count("refs"), class_id, vector))

    def put_blob(self, name: str, data: bytes) -> None:
        self._connection.execute("DELETE FROM blobs WHERE name = ?", [name])
        hashes = self.manifest.ledger.blobs[name] = []
        for part, start in enumerate(range(0, len(data), BLOB_PART)):
            piece = memoryview(data)[start : start + BLOB_PART]
            hashes.append(hashlib.sha256(piece).hexdigest())
            self._connection.execute(
                "INSERT INTO blobs VALUES (?, ?, ?, ?)", (name, part, hashes[-1], piece)
            )

    def put_description(self, name: str, value: dict[str, Any]) -> None:
        self.put_blob(f"{name}.json", json.dumps(value).encode())

    def seal(self) -> None:
        """Store the manifest, as a new revision."""
        self.store_manifest()
        self._store("meta", ("revision", uuid.uuid4().hex), "REPLACE")

    def store_manifest(self) -> None:
        self._store("meta", ("manifest", self.manifest.dumps()), "REPLACE")

    def _store(self, table: str, row: Sequence[Any], verb: str) -> int:
        query = f"{verb} INTO {table} VALUES ({'?, ' * len(row)}?)"
        return self._connection.execute(query, (*row, checksum(self._salt(table), row))).rowcount

    def _insert(self, table: str, row: Sequence[Any], verb: str = "INSERT") -> bool:
        stored = self._store(table, row, verb)
        self.manifest.ledger.rows[table] = self.count(table) + stored
        return bool(stored)

    def _delete(self, table: str, where: str, *values: Any) -> None:
        deleted = self._connection.execute(f"DELETE FROM {table} WHERE {where}", values).rowcount
        self.manifest.ledger.rows[table] = self.count(table) - deleted

    def _note_id(self, table: str, used: int) -> None:
        self.manifest.ledger.last_ids[table] = max(used, self.next_id(table) - 1)
