"""The tables of the current format, and their rows. docs/formats.md says what each column means."""

import json
import sqlite3
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fewvit.arrays import all_finite

FORMAT = 2
APPLICATION_ID = int.from_bytes(b"FViT", "big")

HEADER = ["PRAGMA page_size = 8192", f"PRAGMA application_id = {APPLICATION_ID}"]
BLOBS = """CREATE TABLE blobs (
    name TEXT, part INTEGER, sha256 TEXT, data BLOB, PRIMARY KEY (name, part)
)"""

# A photo goes to `dropped` and back whole, and keeps its id.
PHOTO_TABLES = ("photos", "probes", "inbox", "dropped")
PHOTO_COLUMNS = """
    id INTEGER PRIMARY KEY, class INTEGER, hash TEXT NOT NULL, box TEXT NOT NULL,
    path TEXT NOT NULL, location TEXT, group_name TEXT, added INTEGER, origin TEXT,
    tuned INTEGER NOT NULL, embedding BLOB NOT NULL, extra BLOB NOT NULL,
    checksum INTEGER NOT NULL
"""

# Columns stand in the order of their records' fields, and the checksum last.
TABLES = [
    "CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL, checksum INTEGER NOT NULL)",
    """CREATE TABLE classes (
        id INTEGER PRIMARY KEY, label TEXT NOT NULL UNIQUE, photos INTEGER NOT NULL,
        data TEXT NOT NULL, extra BLOB NOT NULL, checksum INTEGER NOT NULL
    )""",
    *(f"CREATE TABLE {name} ({PHOTO_COLUMNS})" for name in PHOTO_TABLES),
    """CREATE TABLE pictures (
        hash TEXT, box TEXT, kind TEXT, data BLOB NOT NULL, checksum INTEGER NOT NULL,
        PRIMARY KEY (hash, box, kind)
    )""",
    """CREATE TABLE refs (
        id INTEGER PRIMARY KEY, class INTEGER, vector BLOB NOT NULL, bias REAL,
        checksum INTEGER NOT NULL
    )""",
    """CREATE TABLE history (
        id INTEGER PRIMARY KEY, made INTEGER NOT NULL, summary TEXT NOT NULL, undo TEXT NOT NULL,
        checksum INTEGER NOT NULL
    )""",
    "CREATE UNIQUE INDEX photos_by_class ON photos (class, hash, box)",
    "CREATE INDEX photos_by_hash ON photos (hash)",
    "CREATE INDEX refs_by_class ON refs (class)",
]
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class DamageError(sqlite3.DatabaseError):
    """The file does not hold what was written. Its transaction adds the file's name."""


class ClassRow(NamedTuple):
    id: int
    label: str
    photos: int = 0  # How many it has, so that a lost one is missed.
    data: str = "{}"
    extra: bytes = b""

    @property
    def mapping(self) -> dict[str, str]:
        return {} if self.data == "{}" else json.loads(self.data)

    def with_mapping(self, mapping: Mapping[str, str]) -> "ClassRow":
        return self._replace(data=json.dumps(dict(mapping), sort_keys=True))


class Photo(NamedTuple):
    id: int
    class_id: int | None
    hash: str
    box: str
    path: str
    location: str | None
    group: str | None
    added: int | None
    origin: str | None
    tuned: int
    embedding: bytes
    extra: bytes  # The embeddings of its extra views, or a calibration stranger's label.


class Picture(NamedTuple):
    hash: str
    box: str
    kind: str
    data: bytes


class Edit(NamedTuple):
    id: int
    made: int
    summary: str
    undo: str


class Reference(NamedTuple):
    id: int
    class_id: int | None  # None once retired. The row stays, since a code still points to it.
    vector: bytes = b""
    bias: float | None = None


def checksum(salt: str, row: Iterable[Any]) -> int:
    """Return the CRC-32 of a row's blobs, and then of the rest as JSON."""
    plain: list[Any] = [salt]
    running = 0
    for value in row:
        if isinstance(value, bytes):
            running = zlib.crc32(value, running)
            plain.append([len(value)])
        else:
            plain.append(value)
    return zlib.crc32(_to_json(plain).encode(), running)


def to_blob(vector: np.ndarray) -> bytes:
    return vector.astype("<f4", copy=False).tobytes()


def from_blobs(blobs: Iterable[bytes], width: int) -> np.ndarray:
    joined = bytearray()
    for blob in blobs:
        if len(blob) != 4 * width:
            raise DamageError("a vector has the wrong length")
        joined += blob
    vectors = np.frombuffer(joined, "<f4").reshape(-1, width)
    if len(vectors) and not all_finite(vectors):
        raise DamageError("a vector is not finite")
    return vectors
