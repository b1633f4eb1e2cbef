"""Content-keyed files that are bounded in size and safe to delete."""

import hashlib
import json
import os
import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from fewvit.files import PARTIAL_NAME, explaining_writes, partial_beside

GIGABYTE = 2**30
EMBEDDINGS = "embeddings"  # The cache of vectors and thumbnails.
KEY = re.compile("[0-9a-f]{64}")  # What `digest` returns.


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def cache_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("FEWVIT_CACHE") or platformdirs.user_cache_path("fewvit"))


class Cache:
    """A damaged entry is a miss, and a folder that cannot be written is just a slower run.

    Entries spread over 16 ** `shard_digits` folders, so that pruning scans only those written to.
    """

    def __init__(self, name: str, limit: int = 2 * GIGABYTE, shard_digits: int = 2) -> None:
        self._folder, self._digits = cache_folder() / name, shard_digits
        self._shard_limit = limit // 16**shard_digits
        self._written: dict[Path, int] = {}

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        if (data := _read_entry(path, key)) is None:
            return None
        with suppress(OSError):
            os.utime(path)
        return data

    def put(self, key: str, data: bytes) -> None:
        path = self._path(key)
        partial = partial_beside(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(_checksum(key, data) + data)
            partial.replace(path)
            written = self._written.get(path.parent, self._shard_limit) + len(data)
            self._written[path.parent] = 0 if written > self._shard_limit // 10 else written
            if not self._written[path.parent]:
                _prune(path.parent, self._shard_limit)
        except OSError:
            with suppress(OSError):
                partial.unlink()

    def clear(self) -> None:
        with explaining_writes(self._folder):
            for shard in self._folder.glob("?" * self._digits + "/"):
                _prune(shard, 0)

    def _path(self, key: str) -> Path:
        return self._folder / key[: self._digits] / key


def graph_cache() -> Cache:
    return Cache("graphs", 4 * GIGABYTE, shard_digits=0)


def _prune(shard: Path, limit: int) -> None:
    """Drop the entries that were used least recently. A user's own files may lie among them."""
    named = []
    for path in shard.iterdir():
        with suppress(FileNotFoundError):  # Another process may be at work here.
            if (KEY.fullmatch(path.name) or PARTIAL_NAME.fullmatch(path.name)) and path.is_file():
                named.append((path.stat(), path))
    total = 0
    for status, path in sorted(named, key=lambda entry: -entry[0].st_mtime_ns):
        total += status.st_size
        if total > limit and _is_ours(path):
            path.unlink(missing_ok=True)


def _is_ours(path: Path) -> bool:
    return bool(PARTIAL_NAME.fullmatch(path.name)) or _read_entry(path, path.name) is not None


def _read_entry(path: Path, key: str) -> bytes | None:
    try:
        with path.open("rb", buffering=0) as file:
            checksum, data = file.read(4), file.read()
    except OSError:
        return None
    return data if checksum == _checksum(key, data) else None


def _checksum(key: str, data: bytes) -> bytes:
    return zlib.crc32(data, zlib.crc32(key.encode())).to_bytes(4, "big")
