"""Deriving the memory, the search codes and the calibration from the enrolled embeddings."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fewvit.index import calibration, records
from fewvit.index.calibration import Calibration, Outcome, outcome
from fewvit.index.gallery import Gallery, searchable
from fewvit.index.matcher import Matcher
from fewvit.index.search import Compressed
from fewvit.index.store import Store, from_blobs, to_blob
from fewvit.scoring import Memory, project, unit

if TYPE_CHECKING:
    from fewvit.pairing import Fitter

LARGE = 50_000  # References. docs/benchmarks.md has the timings on each side of it.
FOLDS = 5
HIDDEN_MATES = 1


@dataclass(frozen=True)
class Support:
    vectors: np.ndarray
    classes: np.ndarray  # From 0.
    hashes: list[str]

    @cached_property
    def _by_class(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.classes, kind="stable")
        return order, np.append(0, np.bincount(self.classes).cumsum())

    def rows_of(self, number: int) -> np.ndarray:
        order, starts = self._by_class
        return order[starts[number] : starts[number + 1]]


def refit(store: Store, fitter: Fitter) -> None:
    """Derive everything afresh. The result depends on what is enrolled, and not on its history."""
    support, ids = _read_support(store)
    if not len(ids):
        store.set("search", {"approximate": False, "edits": 0})
        store.set("calibration", asdict(Calibration()))
        return
    memory = fitter.fit(support.vectors, support.classes)
    records.write_memory(store, memory, ids)
    rule = _enrolment_rule(memory, support) if len(memory.references) >= LARGE else None
    codes = Compressed.build(searchable(memory, memory.references)).to_bytes() if rule else b""
    store.set_blob("codes", codes)
    store.set(
        "search", {"approximate": bool(rule), "rule": rule, "fit": uuid.uuid4().hex, "edits": 0}
    )
    del memory
    if not calibrate_on_probes(store):
        outcomes = cross_validate(fitter, support, calibration.MOST_IMAGES)
        store.set("calibration", asdict(calibration.calibrate(list(outcomes.values()), len(ids))))


def update_class(store: Store, owner: int) -> None:
    """In a large index, redo one class under the metric as it was fitted."""
    search = store.get("search")
    store.set("search", search | {"edits": search["edits"] + 1})
    store.run("DELETE FROM refs WHERE class = ?", owner)
    vectors = records.embeddings_of(store, owner, store.get("embedder")["dimensions"])
    if len(vectors):
        references = _enrol(records.read_template(store), vectors, search["rule"])
        store.run_many(
            "INSERT INTO refs (class, vector) VALUES (?, ?)",
            ((owner, to_blob(r)) for r in references),
        )


def calibrate_on_probes(store: Store) -> bool:
    """Calibrate on the images that `index calibrate` kept. Say whether there were enough."""
    rows = store.run(
        "SELECT class, embedding FROM probes WHERE hash NOT IN (SELECT hash FROM "
        "images) ORDER BY hash"
    ).fetchall()
    if sum(owner is not None for owner, _ in rows) < calibration.FEWEST_IMAGES:
        return False
    matcher, width = Matcher(store), store.get("embedder")["dimensions"]
    known: list[Outcome] = []
    strangers: list[Outcome] = []
    for owner, blob in rows:
        vector = from_blobs([blob], width)[0]
        match = matcher.match(store, vector, 1 + calibration.RIVALS)
        enrolled = records.embeddings_of(store, int(match.ids[match.best(1)[0]]), width)
        (strangers if owner is None else known).append(outcome(match, owner, vector, enrolled))
    classes = store.one("SELECT count(*) FROM classes")
    result = calibration.calibrate(known, classes, strangers, **store.get("request"))
    store.set("calibration", asdict(result))
    return True


def cross_validate(
    fitter: Fitter, support: Support, most: int, apart: bool = True
) -> dict[int, Outcome]:
    """Score up to `most` images, each against a memory that was fitted without it.

    Enrolled photos often come in near-identical pairs, and later photos do not. So with `apart`,
    an image's closest classmate is left out with it, as long as its class keeps two others.
    """
    sizes = np.bincount(support.classes)
    folds = 1 if len(support.classes) > max(LARGE, most) else FOLDS
    chosen: list[list[int]] = [[] for _ in range(folds)]
    turn = np.zeros(len(sizes), dtype=int)
    eligible = np.flatnonzero(sizes[support.classes] > 1).tolist()
    # Read backwards, hashes are a fixed shuffle that is unrelated to the support's order.
    for row in sorted(eligible, key=lambda row: support.hashes[row][::-1])[:most]:
        number = support.classes[row]
        if (fold := turn[number] % FOLDS) < folds:
            chosen[fold].append(row)
        turn[number] += 1
    outcomes = {}
    for held in filter(None, chosen):
        kept = np.ones(len(support.classes), dtype=bool)
        kept[held] = False
        for row in held if apart else []:
            mates = support.rows_of(support.classes[row])
            mates = mates[kept[mates]]
            closest = mates[np.argsort(-unit(support.vectors[mates]) @ support.vectors[row])]
            kept[closest[:-2][:HIDDEN_MATES]] = False
        gallery = Gallery(
            fitter.fit(support.vectors[kept], support.classes[kept]), np.arange(len(sizes))
        )
        for row, match in zip(held, gallery.matches(support.vectors[held]), strict=True):
            winners = support.rows_of(match.best(1)[0])
            enrolled = support.vectors[winners[kept[winners]]]
            outcomes[row] = outcome(match, support.classes[row], support.vectors[row], enrolled)
    return outcomes


def _read_support(store: Store) -> tuple[Support, np.ndarray]:
    """Read the embeddings in order of content, which no edit or rename can change."""
    rows = store.run("SELECT class, hash, embedding FROM images ORDER BY hash")
    positions: dict[int, int] = {}
    classes, hashes = [], []

    def blobs() -> Iterator[bytes]:
        for owner, content, blob in rows:
            classes.append(positions.setdefault(owner, len(positions)))
            hashes.append(content)
            yield blob

    vectors = from_blobs(blobs(), store.get("embedder")["dimensions"])
    return Support(vectors, np.array(classes, dtype=np.int64), hashes), np.array(list(positions))


def _enrol(memory: Memory, vectors: np.ndarray, rule: str) -> np.ndarray:
    projected = project(memory, vectors)
    return projected.mean(0, keepdims=True) if rule == "mean" else projected


def _enrolment_rule(memory: Memory, support: Support) -> str | None:
    """Find how one class's references follow from its images alone: as their mean, or one each.

    Only then can a class be added without a refit. Other memories stay exact at any size.
    """
    if memory.metric == "dot" or memory.bias is not None:
        return None
    rule = "mean" if memory.classes is None else "each"
    for number in np.linspace(0, support.classes.max(), 20).astype(int):
        stored = memory.references[[number] if memory.classes is None else memory.classes == number]
        derived = _enrol(memory, support.vectors[support.rows_of(number)], rule)
        if stored.shape != derived.shape or np.linalg.norm(
            stored - derived
        ) > 1e-3 * np.linalg.norm(stored):
            return None
    return rule
