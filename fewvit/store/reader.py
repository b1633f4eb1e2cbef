"""Reading one revision. Every row is checked, and so is that none is missing."""

import hashlib
import json
import math
import sqlite3
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fewvit.arrays import all_finite
from fewvit.encoders.inspector import Patches
from fewvit.errors import MissingError, suggest
from fewvit.heads.fitter import Saved
from fewvit.store.manifest import Manifest
from fewvit.store.schema import (
    FORMAT,
    SCENES,
    ClassRow,
    Correction,
    DamageError,
    Edit,
    Photo,
    Picture,
    Pixels,
    Reference,
    Role,
    checksum,
)
from fewvit.threads import in_threads

Record = TypeVar("Record")
Numbered = TypeVar("Numbered", ClassRow, Correction, Edit, Photo, Reference)
MOST_PHOTOS, MOST_VALUES = 25_000, 2**24
# An example's checksum covers its image too.
SOURCES = {
    "examples": """(SELECT id, role, class, hash, box, label, group_name, added, origin, seen,
        path, location, source, file_hash, checksum
        FROM examples CROSS JOIN images USING (image))"""
}
IN_LIST = "IN (SELECT value FROM json_each(?))"


class Page(NamedTuple):
    """A stretch of a list, after a search that ignores case."""

    search: str
    limit: int
    offset: int


class Reader:
    """It lives as long as its transaction, and so do the iterators that it returns."""

    def __init__(self, connection: sqlite3.Connection, saved_format: int = FORMAT) -> None:
        self._connection, self.saved_format = connection, saved_format

    @cached_property
    def revision(self) -> str:
        """A name that every write changes."""
        return self._one("SELECT value FROM meta WHERE key = 'revision'")

    @cached_property
    def manifest(self) -> Manifest:
        for _, text in self._select(_plain, "meta", "key = 'manifest'"):
            return Manifest.from_json(json.loads(text))
        raise DamageError("it has no manifest")

    @property
    def is_small(self) -> bool:
        """Whether reading all of its photos takes only a moment."""
        photos = self.count("enrolled")
        return photos <= MOST_PHOTOS and photos * self.manifest.build.dimensions <= MOST_VALUES

    def require_intact(self) -> None:
        """Before an edit, check SQLite's lookup trees. A row that one lost passes for absent."""
        for table in ("classes", "examples") if self.is_small or not self.manifest.rule else ():
            self._check(table)

    def _check(self, table: str) -> None:
        if table not in self._checked:
            if (verdict := self._one(f"PRAGMA integrity_check({table})")) != "ok":
                raise DamageError(" ".join(str(verdict).split())[:200])
            self._checked.add(table)

    @cached_property
    def _checked(self) -> set[str]:
        return set()

    def count(self, table: str) -> int:
        return self.manifest.ledger.rows.get(table, 0)

    def next_id(self, table: str) -> int:
        return self.manifest.ledger.last_ids.get(table, 0) + 1

    def classes(self) -> Iterator[ClassRow]:
        """Yield those that have photos."""
        return self._whole(self._select(ClassRow, "classes", "photos ORDER BY id"), "classes")

    def empty_classes(self) -> Iterator[ClassRow]:
        rows = self._select(ClassRow, "classes", "NOT photos ORDER BY id")
        return self._whole(rows, "empty classes")

    def name_only_classes(self) -> list[ClassRow]:
        rows = self.empty_classes() if self.count("names only") else ()
        return [row for row in rows if row.is_name_only]

    def answering_classes(self) -> list[ClassRow]:
        return [*self.classes(), *self.name_only_classes()]

    def classes_numbered(self, ids: Collection[int]) -> list[ClassRow]:
        return self._numbered(ClassRow, "classes", ids)

    def count_classes_under(self, photos: int) -> int:
        return self._one("SELECT count(*) FROM classes WHERE photos AND photos < ?", photos)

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
        found = self._mentioning(page.search, "id, label, data FROM classes")
        filters = {"label = ?": label, "photos < ?": fewer_than, f"id {IN_LIST}": found}
        listed = "(photos OR by_name AND length(name_vector))"
        return self._page(ClassRow, "classes", listed, filters, "label", page)

    def page_of_photos(self, page: Page, owner: ClassRow | None) -> tuple[list[Photo], int]:
        """Return some photos in order of id, and how many match. It searches their paths."""
        found = self._mentioning(page.search, f"id, path, NULL FROM {SOURCES['examples']}")
        filters = {"class = ?": owner and owner.id, f"id {IN_LIST}": found}
        return self._page(Photo, "examples", "role = 'enrolled'", filters, "id", page)

    def photos(self, role: Role = "enrolled") -> Iterator[Photo]:
        lookup = "+role" if role == "enrolled" else "role"  # For most rows, a scan is quicker.
        return self._whole(self._select(Photo, "examples", f"{lookup} = ? ORDER BY id", role), role)

    def photos_of(self, owner: ClassRow) -> list[Photo]:
        photos = list(self._select(Photo, "examples", "role = 'enrolled' AND class = ?", owner.id))
        own = {p.id for p in photos if (p.role, p.class_id) == ("enrolled", owner.id)}
        self._require(len(photos) == len(own) == owner.photos, "examples")
        return photos

    def photos_with(self, content: str, role: Role = "enrolled") -> list[Photo]:
        """Find an image in every class that has it, by its own hash or its kept copy's."""
        copied = "SELECT hash FROM pictures WHERE kind = 'alias' AND data = CAST(? AS BLOB)"
        where = f"hash IN ({copied} UNION SELECT ?) AND +role = ?"
        return list(self._select(Photo, "examples", where, content, content, role))

    def photos_numbered(self, ids: Collection[int]) -> list[Photo]:
        return self._numbered(Photo, "examples", ids)

    def photo(self, photo_id: int, role: Role = "enrolled") -> Photo | None:
        return next(self._select(Photo, "examples", "id = ? AND role = ?", photo_id, role), None)

    def scenes(self) -> list[Photo]:
        return sorted(scene for role in SCENES for scene in self.photos(role))

    def scene(self, scene_id: int) -> Photo | None:
        return next(filter(None, (self.photo(scene_id, role) for role in SCENES)), None)

    def boxes_in(self, scenes: Collection[Photo]) -> dict[Photo, list[Photo]]:
        """Return the enrolled photos that were cut from each scene."""
        boxes: dict[str | None, list[Photo]] = {scene.hash: [] for scene in scenes}
        where = f"+role = 'enrolled' AND box != '' AND file_hash {IN_LIST} ORDER BY id"
        for photo in self._select(Photo, "examples", where, json.dumps([*boxes])) if boxes else ():
            boxes[photo.file_hash].append(photo)
        return {scene: boxes[scene.hash] for scene in scenes}

    def count_photos_after(self, photo_id: int) -> int:
        query = "SELECT count(*) FROM examples WHERE id > ? AND +role = 'enrolled'"
        return self._one(query, photo_id)

    def has_vectors(self, photo: Photo) -> bool:
        """One that a rebuild could not find has none. Damage must not pass for that."""
        if not (found := self._one("SELECT 1 FROM vectors WHERE example = ?", photo.id)):
            self._check("vectors")
        return bool(found)

    def all_views(self, photo: Photo) -> np.ndarray:
        """Return (1 + views, width), with as many views as are stored. There may be no vector."""
        last = self._one("SELECT max(view) FROM vectors WHERE example = ?", photo.id)
        return np.empty((0, 0)) if last is None else self.vectors([photo.id], last)[0]

    def vectors(
        self, ids: Sequence[int], views: int = 0, fresh: Mapping[int, np.ndarray] | None = None
    ) -> np.ndarray:
        """Return (photos, 1 + views, width). `fresh` has those that are not stored yet, by id."""
        build, rows = self.manifest.build, {photo_id: row for row, photo_id in enumerate(ids)}
        found = np.full((len(ids), 1 + views, build.dimensions), np.nan, np.float32)
        for photo_id in rows.keys() & (fresh := fresh or {}).keys():
            found[rows.pop(photo_id)] = fresh[photo_id][: 1 + views]
        where, wanted = f"example {IN_LIST} AND view <= ?", json.dumps(list(rows))
        for photo_id, view, name, data in self._select(_plain, "vectors", where, wanted, views):
            self._require(photo_id in rows and view <= views, "vectors")
            found[rows[photo_id], view, build.columns[name]] = np.frombuffer(data, "<f4")
        self._require(not ids or all_finite(found), "vectors")
        return found

    def patches(self, photo: Photo) -> Patches | None:
        """Return those that are stored. If the index inspects, an enrolled photo has some."""
        for _, data in self._select(_plain, "patches", "example = ?", photo.id):
            return Patches.from_bytes(data)
        if self.manifest.build.inspector:
            self._require(photo.role != "enrolled", "patches")
            self._check("patches")
        return None

    def thumbnail(self, photo: Photo) -> bytes | None:
        if not (found := self._picture(photo, "thumbnail")) and self.manifest.build.thumbnails:
            self._check("pictures")
        return found

    def copy(self, photo: Photo) -> bytes | None:
        """Return the copy that is large enough to embed again, if one was kept."""
        return self._picture(photo, "scene" if photo.role in SCENES else "copy")

    def pixels(self, photo: Photo) -> str | None:
        """Return the fingerprint of what it shows, if that was taken."""
        rows = self._select(Pixels, "pixels", "hash = ?", photo.hash)
        return next((row.fingerprint for row in rows), None)

    def aliases(self) -> dict[str, str]:
        """Map the hash of each kept copy that is not the original file to its photo's hash."""
        rows = self._select(Picture, "pictures", "kind = 'alias'")
        return {row.data.decode(): row.hash for row in rows}

    def corrections(self) -> Iterator[Correction]:
        return self._whole(self._select(Correction, "corrections", "1 ORDER BY id"), "corrections")

    def corrections_numbered(self, ids: Collection[int]) -> list[Correction]:
        return self._numbered(Correction, "corrections", ids)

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
            + (SELECT total(length(data)) FROM vectors
                WHERE example IN (SELECT id FROM examples WHERE role GLOB 'dropped*'))
            + (SELECT total(length(data)) FROM patches
                WHERE example IN (SELECT id FROM examples WHERE role GLOB 'dropped*'))
            + (SELECT total(length(data)) FROM pictures
                WHERE hash IN (SELECT hash FROM examples WHERE role GLOB 'dropped*'))"""
        )

    def references(self) -> Iterator[Reference]:
        return _in_force(self._whole(self._select(Reference, "refs", "1 ORDER BY id"), "refs"))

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

    def blob_size(self, name: str) -> int:
        return int(self._one("SELECT total(length(data)) FROM blobs WHERE name = ?", name))

    def description(self, name: str) -> dict[str, Any]:
        return json.loads(self.blob(f"{name}.json"))

    def saved(self, name: str) -> Saved:
        """Return an encoder's model, or the `head` that fits."""
        return Saved(self.description(name), self.blob(f"{name}/weights"))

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
        query = f"SELECT * FROM {SOURCES.get(table, table)} WHERE {where}"
        for *row, stored in self._connection.execute(query, values):
            if checksum(salt, row) != stored:
                raise DamageError(f"a row of its {table} does not match its checksum")
            yield record(*row)

    def _mentioning(self, search: str, query: str) -> str | None:
        """List the ids as JSON. A Python function inside SQL would deadlock a shared connection."""
        if not (wanted := _folded(search)):
            return None
        rows = self._connection.execute(f"SELECT {query}")
        texts = (
            (n, [name, *json.loads(data).values()] if data else [name]) for n, name, data in rows
        )
        return json.dumps([n for n, own in texts if wanted in _folded("\0".join(own))])

    def _page(
        self,
        record: type[Numbered],
        table: str,
        listed: str,
        filters: Mapping[str, Any],
        order: str,
        page: Page,
    ) -> tuple[list[Numbered], int]:
        """`filters` narrow the `listed` rows: conditions with values. None does not apply."""
        used: dict[str, Any] = {sql: value for sql, value in filters.items() if value is not None}
        matching = f"FROM {SOURCES.get(table, table)} WHERE {' AND '.join([listed, *used])}"
        total = self.count("enrolled") if table == "examples" else self.manifest.classes
        if used:
            total = self._one(f"SELECT count(*) {matching}", *used.values())
        some = f"id IN (SELECT id {matching} ORDER BY {order} LIMIT ? OFFSET ?) ORDER BY {order}"
        limit, offset = min(page.limit, total), min(page.offset, total)
        rows = list(self._select(record, table, some, *used.values(), limit, offset))
        self._require(len(rows) == min(limit, total - offset), table)
        return rows, total

    def _whole(self, rows: Iterable[Numbered], table: str) -> Iterator[Numbered]:
        count, last = 0, -math.inf
        for row in rows:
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


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _plain(*row: Any) -> Any:
    return row


def _hashed(data: bytes) -> tuple[str, bytes]:
    return hashlib.sha256(data).hexdigest(), data


def _in_force(references: Iterable[Reference]) -> Iterator[Reference]:
    return (reference for reference in references if reference.class_id is not None)
