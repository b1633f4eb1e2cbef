"""Reading a format 1 file as if it were current, without changing a byte of it.

Only its blobs have checksums. The rest is checked for what a sound file must satisfy.
"""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Collection, Iterator
from functools import cache, cached_property
from typing import Any, get_type_hints

from fewvit.calibration.calibration import Calibration, Rates
from fewvit.calibration.outcomes import SCORES
from fewvit.heads.memory import SCALES
from fewvit.store.manifest import Build, Fit, Ledger, Manifest
from fewvit.store.reader import IN_LIST, Reader, Record
from fewvit.store.schema import DamageError, Photo, Reference, from_blobs

NO_GRAPH = hashlib.sha256(b"").hexdigest()
HEAD_KEYS = {"spec", "name", "provider", "options", "labels", "shape", "width", "grid"}
TABLES = ("meta", "classes", "images", "probes", "refs")

# Each current table, as a query on the old ones. `{0}` prefixes their names.
VIEWS = {
    "classes": """SELECT id, label,
        (SELECT count(*) FROM {0}images WHERE class = {0}classes.id) AS photos, '{{}}' AS data, x''
        FROM {0}classes""",
    "photos": """SELECT id, class, hash, '', path, NULL, NULL, NULL, NULL, 0, embedding, x''
        FROM {0}images""",
    "probes": """SELECT rowid AS id, class, hash, '', 'sha256:' || substr(hash, 1, 16),
        NULL, NULL, NULL, NULL, 0, embedding, x'' FROM {0}probes""",
    "pictures": """SELECT hash, '' AS box, 'thumbnail' AS kind, thumbnail
        FROM {0}images WHERE thumbnail IS NOT NULL""",
    "refs": "SELECT id, class, vector, bias FROM {0}refs",
}


class Format1Reader(Reader):
    format = 1
    checksummed = False

    def __init__(self, connection: sqlite3.Connection, prefix: str = "") -> None:
        super().__init__(connection)
        self._prefix, self._looked_up = prefix, [prefix + table for table in TABLES]

    @cached_property
    def manifest(self) -> Manifest:
        try:
            request = self._meta("request")
            manifest = Manifest(
                self._build(),
                self._fit(),
                Calibration(**self._meta("calibration")),
                request and Rates(**request),
                self._ledger(),
            )
            self._require_plausible(manifest)
        except (KeyError, TypeError, ValueError) as error:
            raise DamageError(f"its settings cannot be read: {error!r}") from error
        return manifest

    def require_intact(self) -> None:
        super().require_intact()
        if self._one(f"PRAGMA foreign_key_check({self._prefix}refs)"):
            raise DamageError("a reference belongs to no class")

    def description(self, name: str) -> dict[str, Any]:
        return self._meta(name)

    def probes(self) -> Iterator[Photo]:
        """They had no ids, and take those after the photos'."""
        probes = list(super().probes())
        from_blobs((probe.embedding for probe in probes), self.manifest.build.dimensions)
        numbered = enumerate(probes, self._last_id("images") + 1)
        return (probe._replace(id=number) for number, probe in numbered)

    def references(self) -> Iterator[Reference]:
        return self._select(Reference, "refs", "1 ORDER BY id")

    def references_numbered(self, ids: Collection[int]) -> list[Reference]:
        """A retired reference has no row here, so none can be missed."""
        where = f"id {IN_LIST} ORDER BY id"
        return list(self._select(Reference, "refs", where, json.dumps(list(ids))))

    def rows(self, record: Callable[..., Record], table: str) -> Iterator[Record]:
        return self._select(record, table, "1")

    def _select(
        self, record: Callable[..., Record], table: str, where: str, *values: Any
    ) -> Iterator[Record]:
        kinds = _kinds(record)
        query = f"SELECT * FROM {self._source(table)} WHERE {where}"
        for row in self._connection.execute(query, values):
            if not all(map(isinstance, row, kinds)):
                raise DamageError(f"a row of its {table} has a value of the wrong type")
            yield record(*row)

    def _source(self, table: str) -> str:
        return f"({VIEWS[table].format(self._prefix)})"

    def _meta(self, key: str) -> Any:
        text = self._one(f"SELECT value FROM {self._prefix}meta WHERE key = ?", key)
        return json.loads(text or "null")

    def _build(self) -> Build:
        embedder = self._meta("embedder")
        height, width = embedder["size"]
        return Build(
            id=self._meta("built"),
            backbone=embedder["backbone"],
            head=self._meta("head")["spec"]["name"],
            height=height,
            width=width,
            fit=embedder["fit"],
            dimensions=embedder["dimensions"],
            graph=embedder["key"],
            precision=embedder["precision"],
            reason=embedder["reason"],
            thumbnails=embedder["thumbnails"],
        )

    def _fit(self) -> Fit | None:
        if not self._count("classes"):
            return None
        search = self._meta("search")
        return Fit(
            search["fit"], rule=search["rule"], edits=search["edits"], **self._meta("memory")
        )

    def _ledger(self) -> Ledger:
        references = self._count("refs")
        if self._meta("search")["approximate"]:  # Retired ones count too.
            references = self._last_id("refs") + 1
        # `blob` finds parts through the table's index, so damage to either shows as a mismatch.
        blobs: dict[str, list[str]] = {}
        for name, sha256 in self._connection.execute(
            "SELECT name, sha256 FROM blobs NOT INDEXED ORDER BY name, part"
        ):
            blobs.setdefault(name, []).append(sha256)
        return Ledger(
            rows={
                "classes": self._count("classes"),
                "photos": self._count("images"),
                "probes": self._count("probes"),
                "refs": references,
            },
            last_ids={
                "classes": self._last_id("classes"),
                "photos": self._last_id("images") + self._count("probes"),
            },
            blobs=blobs,
        )

    def _last_id(self, table: str) -> int:
        """Even a row that was deleted counts."""
        query = "SELECT CAST(seq AS INTEGER) FROM sqlite_sequence WHERE name = ?"
        noted = self._one(query, f"{self._prefix}{table}") or 0
        return max(noted, self._one(f"SELECT max(id) FROM {self._prefix}{table}") or 0)

    def _count(self, table: str) -> int:
        return self._one(f"SELECT count(*) FROM {self._prefix}{table}")

    def _require_plausible(self, manifest: Manifest) -> None:
        build, fit, calibration = manifest.build, manifest.fit, manifest.calibration
        settings = self._meta("model")["settings"]
        blobs, head = manifest.ledger.blobs, self._meta("head")
        sound = {
            "input": (settings["size"], settings["fit"])
            == (f"{build.height}x{build.width}", build.fit),
            "calibration": calibration.score in SCORES and calibration.temperature > 0,
            "scale": not fit or SCALES[0] <= fit.scale <= SCALES[1],
            "metric": not fit or fit.metric in ("euclidean", "cosine", "dot"),
            "head": {*head, *head["spec"], *head["shape"]} == HEAD_KEYS,
            "search": manifest.rule in (None, "mean", "each"),
            "list of blobs": blobs.keys() >= {"map", "weights", "head"}
            and ("graph" in blobs) == (build.graph != NO_GRAPH)
            and (not manifest.rule or "codes" in blobs),
        }
        for part, holds in sound.items():
            if not holds:
                raise DamageError(f"its {part} cannot be right")


@cache
def _kinds(record: Callable[..., Any]) -> list[Any]:
    return list(get_type_hints(record).values())
