"""Writing rows with their checksums, and keeping the ledger true."""

import hashlib
import json
import sqlite3
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from fewvit.index.storage.manifest import Fit, Manifest
from fewvit.index.storage.reader import Reader
from fewvit.index.storage.records import ClassRow, Photo, Picture, Reference, checksum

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

    def put_class(self, row: ClassRow) -> None:
        self._delete("classes", "id = ?", row.id)
        self._insert("classes", row)
        self._note_id("classes", row.id)

    def remove_class(self, class_id: int) -> None:
        """Remove it with its photos, its probes, and the pictures that no other class shows."""
        self._connection.execute(
            """DELETE FROM pictures
            WHERE (hash, box) IN (SELECT hash, box FROM photos WHERE class = :class)
            AND NOT EXISTS (
                SELECT 1 FROM photos
                WHERE hash = pictures.hash AND box = pictures.box AND class != :class
            )""",
            {"class": class_id},
        )
        self._delete("photos", "class = ?", class_id)
        self._delete("probes", "class = ?", class_id)
        self._delete("classes", "id = ?", class_id)

    def add_photo(self, photo: Photo) -> bool:
        """Say whether it is new to its class. The caller keeps the class's count."""
        self._note_id("photos", photo.id)
        return self._insert("photos", photo, "INSERT OR IGNORE")

    def add_picture(self, picture: Picture) -> None:
        self._store("pictures", picture, "INSERT OR IGNORE")

    def replace_probes(self, probes: Iterable[Photo]) -> None:
        self._delete("probes", "1")
        for probe in probes:
            self._note_id("photos", probe.id)
            self._insert("probes", probe)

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
        self._store("meta", ("manifest", self.manifest.dumps()), "REPLACE")
        self._store("meta", ("revision", uuid.uuid4().hex), "REPLACE")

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
