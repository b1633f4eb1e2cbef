"""The tables of the current format. docs/formats.md says what each column means."""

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
