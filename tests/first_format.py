"""Turning an index back into format 1, as the first release would have written it."""

import json
import sqlite3
from contextlib import closing
from dataclasses import asdict

from fewvit.store.connection import reading
from helpers import ROOT

RELEASED = ROOT / "tests/formats/1"
COPIES = """
    INSERT INTO blobs SELECT * FROM new.blobs WHERE name NOT LIKE '%.json';
    INSERT INTO classes SELECT id, label FROM new.classes;
    INSERT INTO images SELECT id, class, hash, path, embedding, data
        FROM new.photos LEFT JOIN new.pictures USING (hash);
    INSERT INTO probes SELECT class, hash, embedding FROM new.probes;
    INSERT INTO refs SELECT id, coalesce(class, 0), vector, bias FROM new.refs;
    DELETE FROM refs WHERE class = 0;
"""


def downgrade(path):
    with reading(path) as reader:
        if reader.format == 1:
            return
        meta, last_photo = meta_of(reader), reader.next_id("photos") - 1
    old = path.with_suffix(".old")
    old.write_bytes((RELEASED / "index.fv").read_bytes())  # For its header and its tables.
    with closing(sqlite3.connect(old, isolation_level=None)) as database:
        for table in ("meta", "blobs", "classes", "images", "probes", "refs", "sqlite_sequence"):
            database.execute(f"DELETE FROM {table}")
        database.execute("ATTACH ? AS new", [str(path)])
        database.executescript(COPIES)
        database.execute("UPDATE sqlite_sequence SET seq = ? WHERE name = 'images'", [last_photo])
        rows = [(key, json.dumps(value)) for key, value in meta.items()]
        database.executemany("INSERT INTO meta VALUES (?, ?)", rows)
        database.execute("VACUUM")
    old.replace(path)


def meta_of(reader):
    manifest = reader.manifest
    build, fit = asdict(manifest.build), asdict(manifest.fit)
    embedder = pick(build, "backbone fit dimensions precision reason thumbnails")
    return {
        "built": build["id"],
        "embedder": embedder | {"size": [build["height"], build["width"]], "key": build["graph"]},
        "model": reader.description("model"),
        "head": reader.description("head"),
        "memory": pick(fit, "metric scale normalize width"),
        "search": pick(fit, "rule edits") | {"fit": fit["id"], "approximate": bool(fit["rule"])},
        "calibration": asdict(manifest.calibration),
        "request": manifest.rates and asdict(manifest.rates),
        "revision": f"first {reader.revision}",
    }


def pick(record, keys):
    return {key: record[key] for key in keys.split()}
