"""The tables of the current format, and their rows.

Vectors are little-endian float32. Outside `blobs` and `images`, a row ends with a `checksum`, whose
salt is the table's name, or for a reference the fit's id. An example's covers its image's columns.
An image, a vector or a picture goes when no example has it.

A blob is stored in parts of 16 MB. Those that are not JSON or ONNX are safetensors.

- `NAME.json`, `NAME/weights`: an encoder's model, with only its head's weights if it is `pinned`.
- `NAME/graph`: from `pixels` to `embedding`, and to an output for each encoder with it as `base`.
- `finder/graph`, `inspector/graph`: from `pixels` to `boxes` and `scores`, or to `patches`.
- `head.json`, `head/weights`: the head that fits.
- `map`: the memory's `weight` and `offset`.
- `memory`, `score.json`, `score`: for a head with its own score, all the memory's arrays, its
  metric and class ids, and any graph from `query` to `logits`. `refs` then only places photos.
- `names`: `references` in order of class id, and `centre`. A logit gains their product with the
  centred unit embedding. `names alone` has the classes with no photos.
- `trials`: the `photos` of a tuning, and each trial's `held_out` ones and `tuned` embeddings.
- `good patches/ID`: a class's coreset as `codes`, with its `radius` and held-out `distances`.
- `codes`: FAISS shards, counted through which code i is the reference with id i. `fine codes` has
  the same references at four bits a dimension.
"""

import hashlib
import json
import sqlite3
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from fewvit.arrays import all_finite

FORMAT = 3
APPLICATION_ID = int.from_bytes(b"FViT", "big")
HEADER = ["PRAGMA page_size = 8192", f"PRAGMA application_id = {APPLICATION_ID}"]
# Columns stand in the order of their records' fields, and the checksum last.
TABLES = {
    "blobs": "name TEXT, part INTEGER, sha256 TEXT, data BLOB, PRIMARY KEY (name, part)",
    # The `manifest`, and the `revision`, which every write changes but those that fill the inbox.
    "meta": "key TEXT PRIMARY KEY, value TEXT NOT NULL, checksum INTEGER NOT NULL",
    "classes": """id INTEGER PRIMARY KEY, label TEXT NOT NULL UNIQUE, photos INTEGER NOT NULL,
        data TEXT NOT NULL, name_vector BLOB NOT NULL, by_name INTEGER NOT NULL,
        checksum INTEGER NOT NULL""",
    "images": """image INTEGER PRIMARY KEY, path TEXT NOT NULL, location TEXT, source TEXT,
        file_hash TEXT""",
    "examples": """id INTEGER PRIMARY KEY, role TEXT NOT NULL, class INTEGER, hash TEXT NOT NULL,
        box TEXT NOT NULL, label TEXT, group_name TEXT, added INTEGER, origin TEXT,
        seen INTEGER NOT NULL, image INTEGER NOT NULL, checksum INTEGER NOT NULL""",
    # View 0 is the photo as it is. A whole scene has no vector.
    "vectors": """example INTEGER, view INTEGER, encoder TEXT, data BLOB NOT NULL,
        checksum INTEGER NOT NULL, PRIMARY KEY (example, view, encoder)""",
    # Safetensors: `codes`, with a row of signed bytes for each patch, and a `shape` of columns,
    # rows, width, height, and 1 if all patches are there. They go row by row, before turned ones.
    "patches": "example INTEGER PRIMARY KEY, data BLOB NOT NULL, checksum INTEGER NOT NULL",
    "pictures": """hash TEXT, box TEXT, kind TEXT, data BLOB NOT NULL, checksum INTEGER NOT NULL,
        PRIMARY KEY (hash, box, kind)""",
    "pixels": """hash TEXT PRIMARY KEY, fingerprint TEXT NOT NULL, checksum INTEGER NOT NULL""",
    "corrections": """id INTEGER PRIMARY KEY, source TEXT, filed_as TEXT NOT NULL, hash TEXT,
        class INTEGER, pixels TEXT, checksum INTEGER NOT NULL""",
    "refs": """id INTEGER PRIMARY KEY, class INTEGER, vector BLOB NOT NULL, bias REAL,
        checksum INTEGER NOT NULL""",
    "history": """id INTEGER PRIMARY KEY, made INTEGER NOT NULL, summary TEXT NOT NULL,
        undo TEXT NOT NULL, checksum INTEGER NOT NULL""",
}
LOOKUPS = {
    "images_by_path": "images (path)",
    "examples_by_class": "examples (role, class)",
    "examples_by_hash": "examples (hash)",
    "examples_by_image": "examples (image)",
    "pictures_by_alias": "pictures (data) WHERE kind = 'alias'",
    "refs_by_class": "refs (class)",
}

Role = Literal[
    "enrolled",
    "calibration",
    "inbox",
    "unlabelled",
    "scene",
    "background",
    "dropped",
    "dropped unlabelled",
    "dropped scene",
]
SCENES: tuple[Role, ...] = ("scene", "background")  # A background is known to hold no object.
# What a role becomes while its photo is kept only for undoing. Any other becomes "dropped".
DROPPED: dict[Role, Role] = {
    "unlabelled": "dropped unlabelled",
    "scene": "dropped scene",
    "background": "dropped scene",
}
Origin = Literal["build", "sync", "hand", "collected"]

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def create(connection: sqlite3.Connection) -> None:
    """Make whatever the file lacks."""
    for name, columns in TABLES.items():
        connection.execute(f"CREATE TABLE IF NOT EXISTS {name} ({columns})")
    for name, columns in LOOKUPS.items():
        connection.execute(f"CREATE INDEX IF NOT EXISTS {name} ON {columns}")


class DamageError(sqlite3.DatabaseError):
    """The file does not hold what was written. Its transaction adds the file's name."""


class ClassRow(NamedTuple):
    id: int
    label: str
    photos: int = 0  # So that a lost one is missed. A class with none is empty.
    data: str = "{}"
    name_vector: bytes = b""  # Under `--names`.
    by_name: int = 0  # 1 if its name is to stand in while it is empty.

    @property
    def is_name_only(self) -> bool:
        return bool(self.by_name and self.name_vector and not self.photos)

    @property
    def answers(self) -> bool:
        return bool(self.photos) or self.is_name_only

    @property
    def mapping(self) -> dict[str, str]:
        return {} if self.data == "{}" else json.loads(self.data)

    def with_mapping(self, mapping: Mapping[str, str]) -> "ClassRow":
        return self._replace(data=json.dumps(dict(mapping), sort_keys=True))


class Photo(NamedTuple):
    """An example, and from `path` on, the image that it is the whole or a box of."""

    id: int
    role: Role
    class_id: int | None  # None for a stranger, a scene, or a collected or unlabelled photo.
    hash: str  # The image's SHA-256. For a box, that of the image's in hex, a space and the box.
    box: str  # Empty, or left,top,right,bottom in pixels of the upright image.
    label: str | None  # As its data gave it, whatever its class is now. None if it came by hand.
    group: str | None
    added: int | None  # Unix time. This and the next are None if it came from format 1.
    origin: Origin | None
    seen: int  # How many frames an inbox photo stands for.
    path: str  # From the data's root.
    location: str | None  # An absolute file: URL, which is never shown. An upload has none.
    source: str | None  # A fingerprint of the data's real path, or "memory" or "hand".
    file_hash: str | None  # A scene's boxes are the enrolled examples that share its own.


class Correction(NamedTuple):
    """A hand edit that overrules a source. It outlasts `forget`, so it holds only fingerprints."""

    id: int
    source: str | None
    filed_as: str  # The label there.
    hash: str | None  # Of a photo that has left the index. None means all that is so filed.
    class_id: int | None  # Where it belongs. None keeps it out.
    pixels: str | None = None  # Of that photo, whose file may yet get other tags.


class Picture(NamedTuple):
    hash: str
    box: str
    kind: str  # A "thumbnail", a kept "copy" or "scene", or an "alias": a reduced copy's SHA-256.
    data: bytes


class Pixels(NamedTuple):
    hash: str
    fingerprint: str  # Of the decoded picture.


class Edit(NamedTuple):
    id: int
    made: int
    summary: str
    undo: str  # JSON: the classes, photos and corrections `before`, their ids `after`, and rates.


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


def fingerprint(text: str) -> str:
    """Return what can recognise a hash, a label or a place, but cannot give it back."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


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
