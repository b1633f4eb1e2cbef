"""The SQLite file: its schema, its transactions and its failures."""

import hashlib
import json
import sqlite3
import uuid
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fewvit.errors import FewvitError, require_format
from fewvit.system.files import scratch_beside
from fewvit.system.outputs import Output

FORMAT = 1
MARK = b"FViT"  # SQLite's application id, which stands in the file's header.
BLOB_PART = 2**24
BUSY_SECONDS = 600
WRITER_CACHE_KB = 2**17  # Hashes arrive in no order, so inserts touch all of their B-trees.

SCHEMA = f"""
PRAGMA page_size = 8192;
PRAGMA application_id = {int.from_bytes(MARK, "big")};
PRAGMA user_version = {FORMAT};
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE blobs (name TEXT, part INTEGER, sha256 TEXT, data BLOB, PRIMARY KEY (name, part));
CREATE TABLE classes (id INTEGER PRIMARY KEY AUTOINCREMENT, label TEXT NOT NULL UNIQUE);
CREATE TABLE images (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    class INTEGER NOT NULL REFERENCES classes ON DELETE CASCADE,
    hash TEXT NOT NULL, path TEXT NOT NULL, embedding BLOB NOT NULL, thumbnail BLOB,
    UNIQUE (class, hash)
);
CREATE TABLE probes (
    class INTEGER REFERENCES classes ON DELETE CASCADE, hash TEXT NOT NULL, embedding BLOB NOT NULL
);
CREATE TABLE refs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    class INTEGER NOT NULL REFERENCES classes ON DELETE CASCADE,
    vector BLOB NOT NULL, bias REAL
);
CREATE INDEX images_by_hash ON images (hash);
CREATE INDEX probes_by_class ON probes (class);
CREATE INDEX refs_by_class ON refs (class);
"""


class Store:
    """One open transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def run(self, sql: str, *values: Any) -> sqlite3.Cursor:
        return self._connection.execute(sql, values)

    def run_many(self, sql: str, rows: Iterable[tuple[Any, ...]]) -> int:
        return self._connection.executemany(sql, rows).rowcount

    def one(self, sql: str, *values: Any) -> Any:
        row = self.run(sql, *values).fetchone()
        return row[0] if row else None

    def get(self, key: str) -> Any:
        return json.loads(self.one("SELECT value FROM meta WHERE key = ?", key) or "null")

    def set(self, key: str, value: Any) -> None:
        self.run("REPLACE INTO meta VALUES (?, ?)", key, json.dumps(value))

    def blob(self, name: str) -> bytes:
        """Return the named bytes, or none. SQLite keeps no checksums, so blobs carry their own."""
        rows = self.run(
            "SELECT sha256, data FROM blobs WHERE name = ? ORDER BY part", name
        ).fetchall()
        if any(hashlib.sha256(data).hexdigest() != checksum for checksum, data in rows):
            raise sqlite3.DatabaseError(f"its {name} does not match its checksum")
        return b"".join(data for _, data in rows)

    def set_blob(self, name: str, data: bytes) -> None:
        self.run("DELETE FROM blobs WHERE name = ?", name)
        for part, start in enumerate(range(0, len(data), BLOB_PART)):
            piece = memoryview(data)[start : start + BLOB_PART]
            checksum = hashlib.sha256(piece).hexdigest()
            self.run("INSERT INTO blobs VALUES (?, ?, ?, ?)", name, part, checksum, piece)


def to_blob(vector: np.ndarray) -> bytes:
    return vector.astype("<f4", copy=False).tobytes()


def from_blobs(blobs: Iterable[bytes], width: int) -> np.ndarray:
    joined = bytearray()
    for blob in blobs:
        if len(blob) != 4 * width:
            raise sqlite3.DatabaseError("a vector has the wrong length")
        joined += blob
    return np.frombuffer(joined, "<f4").reshape(-1, width)


@contextmanager
def reading(path: Path) -> Iterator[Store]:
    """Yield one consistent view of the index."""
    with _explaining(path), closing(_connect(path)) as connection:
        connection.execute("BEGIN")
        _check(connection, path)
        yield Store(connection)


@contextmanager
def writing(path: Path) -> Iterator[Store]:
    """Yield the only writer's transaction. It is on the disk when the block ends, or not at all."""
    with _explaining(path), closing(_connect(path)) as connection:
        _check(connection, path)
        with _transaction(connection) as store:
            yield store


@contextmanager
def creating(output: Output) -> Iterator[Store]:
    """Yield an empty index that takes the place of `path` only once it is whole."""
    path = output.path
    with scratch_beside(path) as scratch, _explaining(path):
        with closing(sqlite3.connect(scratch, isolation_level=None)) as connection:
            connection.executescript(SCHEMA + "PRAGMA journal_mode = MEMORY;")
            with _transaction(connection) as store:
                yield store
            output.require_free()
            if _copy_over(connection, path):
                return
        # A journal from a crashed writer would be played back into the new file.
        path.with_name(f"{path.name}-journal").unlink(missing_ok=True)
        scratch.replace(path)


def is_index(path: Path) -> bool:
    """Ask SQLite, since closing a plain handle would drop this process's locks on the file."""
    try:
        uri = f"{path.absolute().as_uri()}?immutable=1&mode=ro"
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            connection.execute("PRAGMA writable_schema = ON")  # So that a cut file opens too.
            (found,) = connection.execute("PRAGMA application_id").fetchone()
    except sqlite3.DatabaseError:
        return False
    return found == int.from_bytes(MARK, "big")


def _copy_over(new: sqlite3.Connection, path: Path) -> bool:
    """Replace a live index under SQLite's own locks, since other processes may have it open."""
    if not is_index(path):
        return False
    try:
        with closing(_connect(path)) as old:
            new.backup(old)
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise
        return False
    return True


@contextmanager
def _transaction(connection: sqlite3.Connection) -> Iterator[Store]:
    connection.execute("PRAGMA foreign_keys = ON")
    # EXTRA also syncs the folder, without which a power cut could undo the last commit.
    connection.execute("PRAGMA synchronous = EXTRA")
    connection.execute(f"PRAGMA cache_size = -{WRITER_CACHE_KB}")
    connection.execute("BEGIN IMMEDIATE")
    store = Store(connection)
    yield store
    store.set("revision", uuid.uuid4().hex)
    connection.execute("COMMIT")


def _connect(path: Path) -> sqlite3.Connection:
    if not path.is_file():
        raise FewvitError(f"There is no index file {path}. Make one with `fewvit index build`.")
    uri = f"{path.absolute().as_uri()}?mode=rw"  # This falls back to reading a read-only file.
    return sqlite3.connect(uri, uri=True, timeout=BUSY_SECONDS, isolation_level=None)


def _check(connection: sqlite3.Connection, path: Path) -> None:
    if connection.execute("PRAGMA application_id").fetchone()[0] != int.from_bytes(MARK, "big"):
        raise FewvitError(f"{path} is not a fewvit index. Make one with `fewvit index build`.")
    require_format(connection.execute("PRAGMA user_version").fetchone()[0], FORMAT, path)


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        remedies = {
            sqlite3.SQLITE_FULL: "is unchanged, because the disk is full. Free some space",
            sqlite3.SQLITE_IOERR: "is unchanged, because the disk failed or is full. Check it",
            sqlite3.SQLITE_READONLY: (
                "is read-only. Make it and its folder writable, or edit a copy"
            ),
            sqlite3.SQLITE_CANTOPEN: "cannot be opened. Check its permissions and its folder's",
            sqlite3.SQLITE_BUSY: "is locked by another process. Try again when that ends",
            sqlite3.SQLITE_NOTADB: "is not a fewvit index. Make one with `fewvit index build`",
        }
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        remedy = remedies.get(code, "is damaged. Restore a copy, or build it again with --force")
        raise FewvitError(f"{path} {remedy}. ({error})") from error
