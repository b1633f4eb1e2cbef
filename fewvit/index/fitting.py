"""Deriving the memory, the search codes and the calibration from the enrolled embeddings."""

from __future__ import annotations

import uuid
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from fewvit.calibration import calibration
from fewvit.calibration.calibration import Calibration, Outcome, outcome
from fewvit.calibration.holdout import Support, calibrate_on_enrolled
from fewvit.heads.memory import Memory, project
from fewvit.heads.ranking import searchable
from fewvit.index import records
from fewvit.index.matcher import Matcher
from fewvit.index.search import Compressed
from fewvit.index.store import Store, from_blobs, to_blob

if TYPE_CHECKING:
    from fewvit.models.fitter import Fitter

LARGE = 50_000  # References. docs/benchmarks.md has the timings on each side of it.
ROWS_AT_ONCE = 4096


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
        store.set("calibration", asdict(calibrate_on_enrolled(fitter, support)))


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
    enrolled = partial(records.embeddings_of, store, width=width)
    known: list[Outcome] = []
    strangers: list[Outcome] = []
    for owner, blob in rows:
        vector = from_blobs([blob], width)[0]
        match = matcher.match(store, vector, 1 + calibration.RIVALS)
        (strangers if owner is None else known).append(outcome(match, owner, vector, enrolled))
    classes = store.one("SELECT count(*) FROM classes")
    result = calibration.calibrate(known, classes, strangers, **store.get("request"))
    store.set("calibration", asdict(result))
    return True


def _read_support(store: Store) -> tuple[Support, np.ndarray]:
    """Read the embeddings in order of content, which no edit or rename can change."""
    width = store.get("embedder")["dimensions"]
    ids, hashes = [], []
    for image, content in store.run("SELECT id, hash FROM images ORDER BY hash"):
        ids.append(image)
        hashes.append(content)
    # The table is read front to back and shuffled here, which is far quicker than seeking.
    places = np.argsort(ids)
    vectors, owners = np.empty((len(ids), width), np.float32), np.empty(len(ids), np.int64)
    rows = store.run("SELECT class, embedding FROM images ORDER BY id")
    for start in range(0, len(ids), ROWS_AT_ONCE):
        here = places[start : start + ROWS_AT_ONCE]
        owners[here], blobs = zip(*rows.fetchmany(ROWS_AT_ONCE), strict=True)
        vectors[here] = from_blobs(blobs, width)
    numbers = {owner: number for number, owner in enumerate(dict.fromkeys(owners.tolist()))}
    classes = np.array([numbers[owner] for owner in owners.tolist()], dtype=np.int64)
    return Support(vectors, classes, hashes), np.array(list(numbers))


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
