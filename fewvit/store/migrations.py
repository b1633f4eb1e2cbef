"""Bringing an older file to the current format. It keeps its revision, and every id."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import safetensors.numpy

from fewvit.calibration.calibration import SCORES
from fewvit.datasets.paths import shown_name
from fewvit.encoders.encoder import MAIN, TUNED, Encoder
from fewvit.encoders.onnx_runtime import open_session
from fewvit.errors import MALFORMED
from fewvit.heads.fitter import Saved
from fewvit.heads.registry import PLAIN
from fewvit.images.copying import without_metadata
from fewvit.images.decoding import UnreadableError
from fewvit.images.levels import EACH
from fewvit.images.resizing import Preprocess
from fewvit.options import Size
from fewvit.store import history, schema
from fewvit.store.manifest import Manifest
from fewvit.store.schema import (
    ClassRow,
    Correction,
    DamageError,
    Edit,
    Photo,
    Role,
    checksum,
    fingerprint,
    from_blobs,
)
from fewvit.store.writer import Writer

Json = dict[str, Any]

# Format 2 had one table for each role, with these columns.
ROLES: dict[str, Role] = {
    "photos": "enrolled",
    "probes": "calibration",
    "inbox": "inbox",
    "dropped": "dropped",
}
COLUMNS = "id, class_id, hash, box, path, location, grouped, added, origin, tuned, embedding, extra"
CLASS_COLUMNS = "id, label, photos, data, extra, checksum"
# Each table of format 2, as a query on those of format 1. Probes had no ids, and a retired
# reference had no row.
FROM_FORMAT_1 = {
    "classes": """SELECT id, label || '', count, '{}', x'' FROM old_classes
        LEFT JOIN (SELECT class, count(*) AS count FROM old_images GROUP BY class) ON class = id""",
    "photos": """SELECT id, class + 0, hash || '', '', path || '', NULL, NULL, NULL, NULL, 0,
        embedding, x'' FROM old_images""",
    "probes": """SELECT :last_photo + row_number() OVER (ORDER BY rowid), class + 0, hash || '', '',
        'sha256:' || substr(hash, 1, 16), NULL, NULL, NULL, NULL, 0, embedding, x''
        FROM old_probes""",
    "pictures": """SELECT DISTINCT hash || '', '', 'thumbnail', CAST(thumbnail AS BLOB)
        FROM old_images WHERE thumbnail NOTNULL GROUP BY hash""",
    "refs": """WITH RECURSIVE ids (id) AS (SELECT 0 UNION ALL SELECT id + 1 FROM ids LIMIT :refs)
        SELECT id, class + 0, CAST(coalesce(vector, x'') AS BLOB), bias + 0.0
        FROM ids LEFT JOIN old_refs USING (id)""",
}


def migrate(connection: sqlite3.Connection, found: int) -> None:
    try:
        for migration in [_from_format_1, _from_format_2][found - 1 :]:
            migration(connection)
    except (*MALFORMED, StopIteration) as error:
        raise DamageError(f"its rows cannot be read: {error!r}") from error
    connection.execute(f"PRAGMA user_version = {schema.FORMAT}")


def _from_format_1(connection: sqlite3.Connection) -> None:
    """Its rows had no checksums, so SQLite's own checks must vouch for them."""
    tables, run = ("meta", "classes", "images", "probes", "refs"), connection.execute
    for table in tables:
        if run(f"PRAGMA integrity_check({table})").fetchone() != ("ok",):
            raise DamageError(f"its {table} are not intact")
    texts = dict(run("SELECT key, value FROM meta"))
    meta = {key: json.loads(text) for key, text in texts.items() if key != "revision"}
    last = dict(run("SELECT name, seq FROM sqlite_sequence"))
    (refs,) = run("SELECT coalesce(max(id) + 1, 0) FROM refs").fetchone()
    embedder, search = meta["embedder"], meta.get("search") or {}
    if meta["calibration"]["score"] not in SCORES or run("PRAGMA foreign_key_check").fetchone():
        raise DamageError("its parts disagree")
    if search.get("approximate"):
        refs = max(refs, last.get("refs", 0) + 1)
    run("DROP INDEX refs_by_class")
    for table in tables:
        run(f"ALTER TABLE {table} RENAME TO old_{table}")
    for table in ("meta", "classes", "pictures", "refs", *ROLES):
        columns = (schema.TABLES | {"classes": CLASS_COLUMNS}).get(table, f"{COLUMNS}, checksum")
        run(f"CREATE TABLE {table} ({columns})")

    def insert(table: str, row: Any) -> None:
        salt = search["fit"] if table == "refs" else table
        run(f"INSERT INTO {table} VALUES ({'?, ' * len(row)}?)", (*row, checksum(salt, row)))

    rows = dict.fromkeys(FROM_FORMAT_1, 0)
    for table, query in FROM_FORMAT_1.items():
        for row in run(query, {"last_photo": last.get("images", 0), "refs": refs}):
            insert(table, row)
            rows[table] += 1
    for name in ("model", "head"):
        text = texts[name].encode()
        run("INSERT INTO blobs VALUES (?, 0, ?, ?)", (f"{name}.json", _sha256(text), text))
    blobs: dict[str, list[str]] = {}
    for name, sha256 in run("SELECT name, sha256 FROM blobs NOT INDEXED ORDER BY name, part"):
        blobs.setdefault(name, []).append(sha256)
    has_graph = embedder["key"] != _sha256(b"")
    if not blobs.keys() >= {"map", "head", "weights"} or ("graph" in blobs) != has_graph:
        raise DamageError("some of its blobs are missing")
    height, width = embedder.pop("size")
    build = {"id": meta["built"], "head": meta["head"]["spec"]["name"], "graph": embedder["key"]}
    fit = rows["classes"] and {
        "id": search["fit"],
        "rule": search["rule"],
        "edits": search["edits"],
    }
    ids = {"classes": last.get("classes", 0), "photos": last.get("images", 0) + rows["probes"]}
    manifest = {
        "build": embedder | build | {"height": height, "width": width},
        "fit": fit | meta["memory"] if fit else None,
        "calibration": meta["calibration"],
        "rates": meta.get("request"),
        "ledger": {"rows": rows, "last_ids": ids, "blobs": blobs},
    }
    insert("meta", ("manifest", json.dumps(manifest)))
    insert("meta", ("revision", texts["revision"]))
    for table in reversed(tables):
        run(f"DROP TABLE old_{table}")


def _from_format_2(connection: sqlite3.Connection) -> None:
    """Its one model becomes the encoder `main`, and any tuned branch of it the encoder `tuned`."""
    stored = json.loads(next(row[1] for row in _rows(connection, "meta") if row[0] == "manifest"))
    old, ledger = stored["build"], stored["ledger"]
    counts = {table: ledger["rows"].pop(table, 0) for table in ROLES}
    connection.execute("ALTER TABLE classes RENAME TO former_classes")
    schema.create(connection)
    names = {"model.json": f"{MAIN}.json", "head": "head/weights"}
    for before, after in (names | {n: f"{MAIN}/{n}" for n in ("weights", "graph")}).items():
        connection.execute("UPDATE blobs SET name = ? WHERE name = ?", (after, before))
        ledger["blobs"][after] = ledger["blobs"].pop(before, [])
    main = Encoder(
        MAIN,
        old["backbone"],
        None,
        Preprocess(Size(old["height"], old["width"]), old["fit"], EACH),
        old["dimensions"],
        graph="" if old["graph"] == _sha256(b"") else old["graph"],
        precision=old["precision"],
        reason=old["reason"],
    )
    kept = ("id", "head", "thumbnails", "keep_photos", "extra_views", "text_tower", "tune_backbone")
    build = {key: old[key] for key in kept if key in old} | {"encoders": [asdict(main)]}
    writer = Writer(connection, Manifest.from_json(stored | {"build": build}))
    counts["classes"] = writer.manifest.ledger.rows.pop("classes", 0)
    for row in _rows(connection, "classes", "former_classes"):
        writer.add_class(ClassRow(*row))
    if writer.count("classes") != counts["classes"]:
        raise DamageError("rows of its classes are missing")
    if writer.description(MAIN).get("branch"):
        _split_branch(writer, main)
    labels = {row.id: row.label for row in history.past_classes(writer) + list(writer.classes())}
    for table, role in ROLES.items():
        for row in _rows(connection, table):
            _copy_photo(writer, role, labels, *row)
        if writer.count(role) != counts[table]:
            raise DamageError(f"rows of its {table} are missing")
    for edit in list(map(writer.edit, writer.edit_ids())):
        writer.delete_numbered("history", [edit.id])
        writer.add_edit(_converted(writer, edit, labels))
    writer.store_manifest()
    for table in (*ROLES, "former_classes"):
        connection.execute(f"DROP TABLE {table}")


def _rows(connection: sqlite3.Connection, table: str, now: str = "") -> Iterator[list[Any]]:
    """Read a table, which may `now` have another name."""
    for *row, stored in connection.execute(f"SELECT * FROM {now or table}"):
        if checksum(table, row) != stored:
            raise DamageError(f"a row of its {table} does not match its checksum")
        yield row


def _copy_photo(writer: Writer, role: Role, labels: Mapping[int, str], *row: Any) -> None:
    """`extra` held the views' vectors, a stranger's label, or a collected photo's build."""
    number, class_id, content, box, path, location, group, added, origin, _, vector, extra = row
    label, build = None if origin == "hand" else labels.get(class_id), writer.manifest.build
    if origin == "collected":
        vector *= extra.decode() == build.id
    elif class_id is None:
        label = extra.decode() or None
    else:
        vector += extra
    example = (number, role, class_id, content, box, label, group, added, origin, 1)
    photo = _pathless(Photo(*example, path, location, None, None if box else content), labels)
    writer.add_photo(photo)
    if (copy := writer.copy(photo)) and (clean := _cleaned(copy)) != copy:
        writer.put_copy(photo, clean)
    size = 4 * build.dimensions
    views = (vector[start : start + size] for start in range(0, len(vector), size))
    writer.add_vectors(number, from_blobs(views, build.dimensions))


def _pathless(photo: Photo, labels: Mapping[int, str]) -> Photo:
    """An absolute path, from any system, becomes the part of it that may be shown."""
    given = [kind(photo.path) for kind in (PurePosixPath, PureWindowsPath)]
    if not (path := next((each for each in given if each.is_absolute()), None)):
        return photo
    shown = shown_name(path, labels.get(photo.class_id or 0, ""))
    return photo._replace(path=shown, location=photo.location or path.as_uri())


def _cleaned(copy: bytes) -> bytes:
    try:
        return without_metadata(copy)
    except UnreadableError:  # Such as a HEIC file, without its decoder. It may be the only copy.
        return copy


def _converted(writer: Writer, edit: Edit, labels: Mapping[int, str]) -> Edit:
    """An edit held only the ids of the photos that it dropped, and some columns of the others."""
    undo, before, after = json.loads(edit.undo), [], []
    for table in ("photos", "probes", "inbox"):
        touched = undo.pop(table, {})
        altered = {row["id"]: row for row in touched.get("altered", [])}
        for number in (*touched.get("dropped", []), *altered):
            (photo,) = writer.photos_numbered([number])
            then = {k: v for k, v in altered.get(number, {}).items() if k != "tuned"}
            before.append(_pathless(photo._replace(role=ROLES[table], **then), labels))
        after += touched.get("after", [])
    undo["photos"] = {"before": before, "after": after}
    undo["corrections"] = {"before": [], "after": []}
    for meant in _corrections_by(edit.summary, undo):
        writer.add_correction(correction := Correction(writer.next_id("corrections"), None, *meant))
        undo["corrections"]["after"].append(correction.id)
    return edit._replace(undo=json.dumps(undo))


def _corrections_by(summary: str, undo: Json) -> list[tuple[str, str | None, int | None]]:
    """Only the history tells what was done by hand. Return what a sync must now leave alone."""
    if summary.startswith(("drop", "remove")):
        photos = [photo for photo in undo["photos"]["before"] if photo.role == "enrolled"]
        return [(fingerprint(p.label or ""), fingerprint(p.hash), None) for p in photos]
    if summary.startswith(("rename", "merge")):
        (heir,), rows = undo["classes"]["after"], undo["classes"]["before"]
        return [(fingerprint(label), None, heir) for _, label, *_ in rows]
    return []


def _split_branch(writer: Writer, main: Encoder) -> None:
    model, weights = writer.saved(MAIN)
    branch, tuned_on = model.pop("branch"), model.pop("tuned_on")
    tensors = safetensors.numpy.load(weights)

    def save(name: str, description: Json, prefix: str) -> None:
        own = [key for key in tensors if key.startswith(prefix)]
        data = safetensors.numpy.save({k.removeprefix(prefix): tensors.pop(k) for k in own})
        writer.put_saved(name, Saved(model | description | {"sha256": _sha256(data)}, data))

    network = {key: branch[key] for key in ("settings", "architecture", "shared")}
    past = {"labels": [], "earlier_labels": [], "trained_on": tuned_on, "pinned": None}
    save(TUNED, network | past | {"head": asdict(PLAIN)}, "_branch.")
    untuned = {"trained_on": sorted(set(model["trained_on"]).difference(tuned_on))}
    save(MAIN, untuned, "head." if model["pinned"] else "")
    if main.graph:
        writer.put_blob(f"{MAIN}/graph", graph := _without_join(writer.blob(f"{MAIN}/graph")))
        main = replace(main, graph=_sha256(graph))
    if trials := writer.blob("trials"):
        width = safetensors.numpy.load(trials)["tuned"].shape[-1]
    else:  # Every photo that it was tuned on has been erased.
        pixels = np.zeros((1, *main.preprocess.size, 3), np.uint8)
        width = open_session(graph).run([TUNED], {"pixels": pixels})[0].shape[1]
    main = replace(main, width=main.width - width)
    own = {"backbone": branch["settings"]["backbone"], "width": width, "weight": branch["weight"]}
    tuned = replace(main, name=TUNED, base=MAIN, **own)
    writer.update(build=replace(writer.manifest.build, encoders=[main, tuned]))


def _without_join(graph: bytes) -> bytes:
    """The last node joined the two vectors. Now each is an output."""
    import onnx

    from fewvit.encoders.graphs import remade

    model, outputs = onnx.load_from_string(graph), ["embedding", TUNED]
    *nodes, join = model.graph.node
    for part, output in zip(join.input, outputs, strict=True):
        nodes.append(onnx.helper.make_node("Identity", [part], [output]))
    return remade(model, nodes, model.graph.initializer, outputs)


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
