"""Writing rows with their checksums, and keeping the ledger true."""

import hashlib
import json
import re
import sqlite3
import uuid
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fewvit.encoders.finder import Finder
from fewvit.encoders.inspector import Patches
from fewvit.heads.fitter import Saved
from fewvit.store.manifest import Build, Fit, Manifest
from fewvit.store.reader import IN_LIST, Reader
from fewvit.store.schema import (
    SCENES,
    ClassRow,
    Correction,
    Edit,
    Photo,
    Picture,
    Pixels,
    Reference,
    checksum,
    to_blob,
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
        self._store("classes", row, "INSERT")
        self._tally_class(row, 1)
        self._note_id("classes", row.id)

    def add_correction(self, correction: Correction) -> None:
        self._insert("corrections", correction)
        self._note_id("corrections", correction.id)

    def add_photo(self, photo: Photo) -> None:
        """The caller keeps its class's count."""
        example, image = photo[:-4], photo[-4:]
        same = "path = ? AND location IS ? AND source IS ? AND file_hash IS ?"
        number = (
            self._one(f"SELECT image FROM images WHERE {same}", *image)
            or self._execute("INSERT INTO images VALUES (NULL, ?, ?, ?, ?)", *image).lastrowid
        )
        row = (*example, number, checksum("examples", photo))
        self._execute(f"INSERT INTO examples VALUES ({', '.join('?' * len(row))})", *row)
        self._tally(photo.role, 1)
        self._note_id("photos", photo.id)

    def add_vectors(self, photo_id: int, vectors: np.ndarray) -> None:
        """Take the ensemble's vectors of a photo and of its views."""
        for view, vector in enumerate(vectors):
            for name, columns in self.manifest.build.columns.items():
                self._store("vectors", (photo_id, view, name, to_blob(vector[columns])), "INSERT")

    def put_patches(self, photo_id: int, patches: Patches) -> None:
        self._store("patches", (photo_id, patches.to_bytes()), "REPLACE")

    def add_thumbnail(self, photo: Photo, thumbnail: bytes) -> None:
        picture = Picture(photo.hash, photo.box, "thumbnail", thumbnail)
        self._store("pictures", picture, "INSERT OR IGNORE")

    def add_pixels(self, photo: Photo, pixels: str) -> None:
        """Keep the fingerprint by which it is known again when only its tags have changed."""
        self._store("pixels", Pixels(photo.hash, pixels), "REPLACE")

    def replace_looks(self, photo: Photo, vectors: np.ndarray, thumbnail: bytes) -> None:
        """For a photo that is now decoded otherwise. One with no thumbnail gets none."""
        self._execute("DELETE FROM vectors WHERE example = ?", photo.id)
        self.add_vectors(photo.id, vectors)
        if self.thumbnail(photo):
            self._store(
                "pictures", Picture(photo.hash, photo.box, "thumbnail", thumbnail), "REPLACE"
            )

    def put_copy(self, photo: Photo, copy: bytes) -> None:
        """A copy that is not the original file gets an alias, so that it is known again."""
        kind = "scene" if photo.role in SCENES else "copy"
        self._store("pictures", Picture(photo.hash, photo.box, kind, copy), "REPLACE")
        if kind == "copy" and (alias := hashlib.sha256(copy).hexdigest()) != photo.hash:
            picture = Picture(photo.hash, photo.box, "alias", alias.encode())
            self._store("pictures", picture, "REPLACE")

    def add_edit(self, edit: Edit) -> None:
        self._insert("history", edit)
        self._note_id("history", edit.id)

    def delete_numbered(self, table: str, ids: Collection[int]) -> None:
        self._delete(table, f"id {IN_LIST}", json.dumps(list(ids)))

    def delete_classes(self, rows: Iterable[ClassRow]) -> None:
        for row in rows:
            deleted = self._execute("DELETE FROM classes WHERE id = ?", row.id)
            self._tally_class(row, -deleted.rowcount)

    def delete_photos(self, photos: Iterable[Photo]) -> None:
        """What else they have stays, until a `sweep`."""
        for photo in photos:
            where = "id = ? AND role = ?"
            deleted = self._execute(f"DELETE FROM examples WHERE {where}", photo.id, photo.role)
            self._tally(photo.role, -deleted.rowcount)

    def sweep(self, photos: Sequence[Photo]) -> None:
        """Delete all that is stored of these photos, unless an example has it."""
        for table, column, values, user in (
            ("vectors", "example", [photo.id for photo in photos], "id = vectors.example"),
            ("patches", "example", [photo.id for photo in photos], "id = patches.example"),
            ("pictures", "hash", [photo.hash for photo in photos], "hash = pictures.hash"),
            ("pixels", "hash", [photo.hash for photo in photos], "hash = pixels.hash"),
            ("images", "path", [photo.path for photo in photos], "image = images.image"),
        ):
            unused = f"{column} = ? AND NOT EXISTS (SELECT 1 FROM examples WHERE {user})"
            self._connection.executemany(f"DELETE FROM {table} WHERE {unused}", zip(values))

    def replace_build(self, build: Build) -> None:
        """Delete the old encoders, and all vectors and patches."""
        old = {encoder.name for encoder in self.manifest.build.encoders}
        for name in [n for n in self.manifest.ledger.blobs if re.split("[./]", n)[0] in old]:
            self.put_blob(name, b"")
        self._execute("DELETE FROM vectors")
        self._execute("DELETE FROM patches")
        self.update(build=build)

    def replace_finder(self, finder: Finder | None, graph: bytes) -> None:
        self.put_blob("finder/graph", graph)
        self.update(finder=finder)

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
        self._execute("DELETE FROM blobs WHERE name = ?", name)
        hashes = self.manifest.ledger.blobs[name] = []
        for part, start in enumerate(range(0, len(data), BLOB_PART)):
            piece = memoryview(data)[start : start + BLOB_PART]
            hashes.append(hashlib.sha256(piece).hexdigest())
            self._execute("INSERT INTO blobs VALUES (?, ?, ?, ?)", name, part, hashes[-1], piece)

    def put_description(self, name: str, value: dict[str, Any]) -> None:
        self.put_blob(f"{name}.json", json.dumps(value).encode())

    def put_saved(self, name: str, saved: Saved) -> None:
        self.put_description(name, saved.description)
        self.put_blob(f"{name}/weights", saved.weights)

    def seal(self) -> None:
        """Store the manifest, as a new revision."""
        self.store_manifest()
        self._store("meta", ("revision", uuid.uuid4().hex), "REPLACE")

    def store_manifest(self) -> None:
        self._store("meta", ("manifest", self.manifest.dumps()), "REPLACE")

    def _store(self, table: str, row: Sequence[Any], verb: str) -> None:
        query = f"{verb} INTO {table} VALUES ({'?, ' * len(row)}?)"
        self._execute(query, *row, checksum(self._salt(table), row))

    def _insert(self, table: str, row: Sequence[Any]) -> None:
        self._store(table, row, "INSERT")
        self._tally(table, 1)

    def _delete(self, table: str, where: str, *values: Any) -> None:
        self._tally(table, -self._execute(f"DELETE FROM {table} WHERE {where}", *values).rowcount)

    def _execute(self, query: str, *values: Any) -> sqlite3.Cursor:
        return self._connection.execute(query, values)

    def _tally(self, table: str, change: int) -> None:
        self.manifest.ledger.rows[table] = self.count(table) + change

    def _tally_class(self, row: ClassRow, change: int) -> None:
        self._tally("classes" if row.photos else "empty classes", change)
        if row.is_name_only:
            self._tally("names only", change)

    def _note_id(self, table: str, used: int) -> None:
        self.manifest.ledger.last_ids[table] = max(used, self.next_id(table) - 1)
