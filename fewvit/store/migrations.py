"""Bringing an older file to the current format, inside the transaction of its first edit."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import replace

from fewvit.store import format1, schema
from fewvit.store.schema import DamageError, Picture, Reference
from fewvit.store.writer import Writer


def migrate(connection: sqlite3.Connection, found: int) -> None:
    for number in range(found + 1, schema.FORMAT + 1):
        MIGRATIONS[number](connection)
        connection.execute(f"PRAGMA user_version = {number}")


def _to_format_2(connection: sqlite3.Connection) -> None:
    """Copy every row with a checksum. The blobs, which are most of the file, stay in place."""
    for table in format1.TABLES:
        connection.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
    old = format1.Format1Reader(connection, prefix="old_")
    old.require_intact()  # Or the new checksums would vouch for the damage.
    connection.execute("DROP INDEX refs_by_class")
    for statement in schema.TABLES:
        connection.execute(statement)
    manifest = old.manifest
    new = Writer(connection, replace(manifest, ledger=replace(deepcopy(manifest.ledger), rows={})))
    for row in old.classes():
        new.add_class(row)
    for photo in old.photos():
        new.add_photo(photo)
    for picture in old.rows(Picture, "pictures"):
        new.add_picture(picture)
    new.add_photos("probes", old.probes())
    new.replace_references(manifest.fit, _without_gaps(old.references(), old.count("refs")))
    for name in ("model", "head"):
        new.put_description(name, old.description(name))
    new.seal()
    for table in format1.TABLES:
        connection.execute(f"DROP TABLE old_{table}")


def _without_gaps(references: Iterable[Reference], count: int) -> Iterator[Reference]:
    """Format 1 deleted the references that it retired."""
    expected = 0
    for reference in references:
        if reference.id >= count:
            raise DamageError("a reference has an id that was never given")
        yield from (Reference(gap, None) for gap in range(expected, reference.id))
        yield reference
        expected = reference.id + 1
    yield from (Reference(gap, None) for gap in range(expected, count))


# By the format that each one makes.
MIGRATIONS: dict[int, Callable[[sqlite3.Connection], None]] = {2: _to_format_2}
