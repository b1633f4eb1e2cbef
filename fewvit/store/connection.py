"""The SQLite file: its transactions and its failures."""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from pathlib import Path, PurePath
from typing import TypeVar

from fewvit.errors import StaleError, StateError, require_format
from fewvit.files import put_in_place, scratch_beside
from fewvit.outputs import Output
from fewvit.store import schema
from fewvit.store.manifest import Manifest
from fewvit.store.migrations import migrate
from fewvit.store.reader import Reader
from fewvit.store.schema import DamageError
from fewvit.store.writer import Writer

BUSY_SECONDS = 600
WRITER_CACHE_KB = 2**17  # Hashes arrive in no order, so inserts touch all of their B-trees.
UNWRITABLE = (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN)

MOST_COPIES = 4
COPY_CACHE_KB = 2**19  # A private copy stays in memory up to here.

Opened = TypeVar("Opened", bound=Reader)
LazyReader = Callable[[], Reader]

_copies: dict[Path, tuple[object, sqlite3.Connection]] = {}  # Of older files, with their stamps.
_copying = threading.Lock()


class MovedError(StaleError):
    """The file has left the revision that the caller began with."""


class BusyError(StateError):
    """A writer kept the file locked for longer than the caller would wait."""


@contextmanager
def reading(path: Path, at: str | None = None, patience: float = BUSY_SECONDS) -> Iterator[Reader]:
    """Yield the current revision, which must be `at` if that is given.

    No writer can commit until the block ends, so do no slow work in it.
    """
    with _explaining(path), closing(_connect(path, patience)) as connection:
        connection.execute("BEGIN")
        if (found := _format_of(connection, path)) < schema.FORMAT:
            connection = _private_copy(connection, path, found)
        else:
            _copies.pop(path, None)
        yield _at(Reader(connection, found), path, at)


@contextmanager
def reading_if_needed(path: Path, at: str) -> Iterator[LazyReader]:
    """Yield a function that opens the file when it is first called."""
    with ExitStack() as stack:
        yield cache(lambda: stack.enter_context(reading(path, at)))


class WriteLock:
    """While it is held, nobody else edits. Readers go on until the commit."""

    commits = 0  # By this process, to any file.

    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self._connection, self._path = connection, path

    @contextmanager
    def writing(self, at: str) -> Iterator[Writer]:
        """Change revision `at`. The change is on the disk when the block ends, or not at all."""
        writer = self._migrated(at)
        yield writer
        writer.seal()
        self._connection.execute("COMMIT")
        WriteLock.commits += 1

    @contextmanager
    def writing_inbox(self) -> Iterator[Writer]:
        """Fill the inbox. No answer depends on it, so the revision stays, and no edit restarts."""
        writer = self._migrated(at=None)
        yield writer
        writer.store_manifest()
        self._connection.execute("COMMIT")

    def _migrated(self, at: str | None) -> Writer:
        if (found := _format_of(self._connection, self._path)) < schema.FORMAT:
            migrate(self._connection, found)
        return _at(Writer(self._connection), self._path, at)


@contextmanager
def write_lock(path: Path, patience: float = BUSY_SECONDS) -> Iterator[WriteLock]:
    with _explaining(path), closing(_connect(path, patience)) as connection:
        _begin_writing(connection)
        yield WriteLock(connection, path)


@contextmanager
def creating(output: Output, manifest: Manifest) -> Iterator[Writer]:
    """Yield an empty index that takes the output's place only once it is whole."""
    path = output.path
    with scratch_beside(path) as scratch, _explaining(path):
        with closing(sqlite3.connect(scratch, isolation_level=None)) as connection:
            for statement in [*schema.HEADER, "PRAGMA journal_mode = MEMORY"]:
                connection.execute(statement)
            _begin_writing(connection)
            connection.execute(f"PRAGMA user_version = {schema.FORMAT}")
            schema.create(connection)
            writer = Writer(connection, manifest)
            yield writer
            writer.seal()
            connection.execute("COMMIT")
            output.require_free()
            if _copy_over(connection, path):
                return
        # A journal from a crashed writer would be played back into the new file.
        _journal_of(path).unlink(missing_ok=True)
        put_in_place(scratch, path)


def compact(path: Path) -> None:
    """Write the file anew, without its free pages and whatever lingers between its rows."""
    with _explaining(path), closing(_connect(path)) as connection:
        connection.execute("PRAGMA synchronous = EXTRA")
        connection.execute("VACUUM")


def is_index(path: Path) -> bool:
    """Ask SQLite, since closing a plain handle would drop this process's locks on the file."""
    try:
        uri = f"{uri_of(path.absolute())}?immutable=1&mode=ro"
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            connection.execute("PRAGMA writable_schema = ON")  # So that a cut file opens too.
            return _pragma(connection, "application_id") == schema.APPLICATION_ID
    except sqlite3.DatabaseError:
        return False


def _copy_over(new: sqlite3.Connection, path: Path) -> bool:
    """Replace a live index under SQLite's own locks, since other processes may have it open."""
    if not is_index(path):
        return False
    try:
        with closing(_connect(path)) as old:
            new.backup(old)
    except sqlite3.DatabaseError as error:
        if _code(error) not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise
        return False
    return True


def _connect(path: Path, patience: float = BUSY_SECONDS) -> sqlite3.Connection:
    if not path.is_file():
        raise StateError(f"There is no index file {path}. Make one with `fewvit index build`.")
    uri = f"{uri_of(path.absolute())}?mode=rw"  # This falls back to reading a read-only file.
    return sqlite3.connect(uri, uri=True, timeout=patience, isolation_level=None)


def _private_copy(source: sqlite3.Connection, path: Path, found: int) -> sqlite3.Connection:
    """Migrate a nameless copy, which this process's threads share until the file changes."""
    status = path.stat()
    stamp = os.getpid(), status.st_ino, status.st_size, status.st_mtime_ns, Reader(source).revision
    with _copying:
        if (known := _copies.get(path)) is None or known[0] != stamp:
            copy = sqlite3.connect("", check_same_thread=False, cached_statements=0)
            copy.execute(f"PRAGMA cache_size = -{COPY_CACHE_KB}")
            source.backup(copy)
            copy.executescript("PRAGMA journal_mode = OFF; BEGIN")
            migrate(copy, found)
            copy.execute("COMMIT")
            for oldest in list(_copies)[: 1 - MOST_COPIES]:
                _copies.pop(oldest, None)
            known = _copies[path] = stamp, copy
        return known[1]


def uri_of(path: PurePath) -> str:
    """SQLite takes no host in a URI, so a Windows share's goes into the path."""
    uri = path.as_uri()
    return uri if uri.startswith("file:///") else uri.replace("file://", "file:////", 1)


def _begin_writing(connection: sqlite3.Connection) -> None:
    # EXTRA also syncs the folder, without which a power cut could undo the last commit.
    connection.execute("PRAGMA synchronous = EXTRA")
    connection.execute("PRAGMA fullfsync = ON")  # macOS would stop at the drive's cache.
    # A deleted row has a valid checksum, so damage must not be able to bring one back.
    connection.execute("PRAGMA secure_delete = ON")
    connection.execute(f"PRAGMA cache_size = -{WRITER_CACHE_KB}")
    connection.execute("BEGIN IMMEDIATE")


def _format_of(connection: sqlite3.Connection, path: Path) -> int:
    if _pragma(connection, "application_id") != schema.APPLICATION_ID:
        raise StateError(f"{path} is not a fewvit index. Make one with `fewvit index build`.")
    require_format(found := _pragma(connection, "user_version"), schema.FORMAT, path)
    # SQLite misses whole pages, but fills out part of one with zeros.
    if path.stat().st_size % _pragma(connection, "page_size"):
        raise DamageError("it was cut short")
    return found


def _at(reader: Opened, path: Path, at: str | None) -> Opened:
    if at is not None and reader.revision != at:
        raise MovedError(f"{path} was changed meanwhile. Try again.")
    return reader


def _journal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-journal")


def _pragma(connection: sqlite3.Connection, name: str) -> int:
    return connection.execute(f"PRAGMA {name}").fetchone()[0]


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:  # SQLite may quote damaged bytes.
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
        code = _code(error)
        remedy = remedies.get(code, "is damaged. Restore a copy, or build it again with --force")
        if code in UNWRITABLE and (journal := _journal_of(path)).exists():
            remedy = (
                f"holds an interrupted edit, which cannot be undone where it cannot be written. "
                f"Copy it and {journal.name} to a writable folder, and open it there"
            )
        kind = BusyError if code == sqlite3.SQLITE_BUSY else StateError
        raise kind(f"{path} {remedy}. ({error})") from error
