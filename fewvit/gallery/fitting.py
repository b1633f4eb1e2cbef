"""Deriving the memory, the search codes and the calibration from the photos.

This is the slow part of a build or an edit, and touches no file. Its result depends on what is
enrolled, and not on the order in which it came.
"""

from __future__ import annotations

import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fewvit.answering.codes import Codes
from fewvit.calibration.calibration import (
    DEFAULT_KEEP,
    FEWEST_IMAGES,
    Calibration,
    Rates,
    calibrate,
    usual_score,
)
from fewvit.calibration.estimate import Estimate, Guess, from_separate
from fewvit.calibration.folds import Exposure
from fewvit.calibration.holdout import calibrate_on_enrolled, estimate_on_enrolled, hold_out
from fewvit.calibration.outcomes import Outcome, outcomes
from fewvit.errors import log
from fewvit.heads.memory import Memory, project
from fewvit.heads.ranking import Gallery, lead_of
from fewvit.heads.support import Support
from fewvit.store.manifest import Build, Fit, Rule
from fewvit.store.memories import write_memory, write_whole_memory
from fewvit.store.reader import Reader
from fewvit.store.schema import ClassRow, Photo, from_blobs
from fewvit.store.writer import Writer

if TYPE_CHECKING:
    from fewvit.heads.fitter import Fitter

SAMPLE = 16  # Photos.
LARGE = 50_000  # References. docs/benchmarks.md has the timings on each side of it.


@dataclass(frozen=True)
class Fitted:
    fit: Fit
    gallery: Gallery
    codes: bytes
    calibration: Calibration
    estimate: Estimate | None
    memory: Memory  # As the head made it.
    graph: bytes  # Of its `score`, if that answers and can be traced.

    def write(self, writer: Writer) -> None:
        write_memory(writer, self.fit, self.gallery)
        if self.fit.scoring != "memory":
            write_whole_memory(writer, self.memory, self.gallery.ids, self.graph)
        writer.put_blob("codes", self.codes)
        writer.update(calibration=self.calibration, estimate=self.estimate, estimated=True)


def stored_fitter(reader: Reader) -> Callable[[], Fitter]:
    """Read the head now, and make it when asked: that imports torch, and takes seconds."""
    stored = reader.description("head"), reader.blob("head")

    def make() -> Fitter:
        from fewvit.heads.fitter import Fitter

        return Fitter.unpack(*stored)

    return make


def support_of(
    photos: Iterable[Photo], build: Build, rows: Iterable[ClassRow] = ()
) -> tuple[Support, np.ndarray]:
    """Return the embeddings in order of content, and the id of each class by its number.

    The classes' `rows` are read only for their names.
    """
    hashes, class_ids, groups, extras, width = [], [], [], [], build.dimensions

    def embeddings() -> Iterator[bytes]:
        for photo in photos:
            hashes.append(photo.hash)
            class_ids.append(photo.class_id)
            groups.append(photo.group)
            if build.extra_views:
                extras.append(photo.extra)
            yield photo.embedding

    vectors = from_blobs(embeddings(), width)
    # One image may be in two classes. What else those hold decides which comes first.
    contents = dict.fromkeys(class_ids, 0)
    for content, class_id in zip(hashes, class_ids, strict=True):
        contents[class_id] += zlib.crc32(content.encode())
    tie_breaks = np.array([contents[class_id] for class_id in class_ids])
    order = np.lexsort((tie_breaks, np.array(hashes, dtype=bytes)))
    owners = [class_ids[row] for row in order.tolist()]
    numbers = {class_id: number for number, class_id in enumerate(dict.fromkeys(owners))}
    classes = np.array([numbers[class_id] for class_id in owners], dtype=np.int64)
    views = names = None
    if build.extra_views:
        views = from_blobs(extras, build.extra_views * width).reshape(len(order), -1, width)[order]
    if build.text_tower:
        stored = {row.id: row.extra for row in rows}
        names = from_blobs((stored[class_id] for class_id in numbers), width)
    support = Support(
        vectors[order],
        classes,
        [hashes[row] for row in order.tolist()],
        views,
        names,
        [groups[row] for row in order.tolist()] if any(groups) else None,
    )
    return support, np.array(list(numbers))


def fit(
    fitter: Fitter,
    support: Support,
    ids: np.ndarray,
    exposure: Exposure,
    probes: Iterable[Photo] = (),
    rates: Rates | None = None,
) -> Fitted:
    """Calibrate on the `probes` if enough of them are new to the index, and else on the support."""
    usable = [
        probe for probe in _not_enrolled(probes, support) if not exposure.has_seen(probe.hash)
    ]
    keep, held_out = rates.keep if rates else DEFAULT_KEEP, None
    if not rates or sum(probe.class_id is not None for probe in usable) < FEWEST_IMAGES:
        # First, since two memories may not fit at once.
        held_out = hold_out(fitter, support, exposure, keep)
    whole = fitter.memory_of(support)
    gallery, (scoring, graph) = (
        fitter.gallery_of(whole, support, ids),
        fitter.scoring(whole, support),
    )
    memory, large = gallery.memory, len(gallery.memory.references) >= LARGE
    rule = _enrolment_rule(memory, support) if large and scoring == "memory" else None
    score = usual_score(len(ids), own_logits=gallery.score is not None)
    _warn_if_blind(gallery, support)
    if held_out is not None:
        sizes = np.bincount(support.classes)
        calibration = calibrate_on_enrolled(held_out, sizes, lead_of(gallery, support), score, keep)
        estimate = estimate_on_enrolled(held_out, sizes)
        estimate = estimate and estimate.with_ids(ids)
    else:
        assert rates
        numbers = {class_id: number for number, class_id in enumerate(ids.tolist())}
        vectors = from_blobs((probe.embedding for probe in usable), support.vectors.shape[1])
        judged = outcomes(
            gallery.rankings(vectors, in_bulk=large),
            [probe.class_id for probe in usable],
            vectors,
            lambda class_id: support.vectors_of(numbers[class_id]),
        )
        calibration, estimate = calibrate_on_probes(usable, judged, len(ids), score, rates)
    fitted = Fit(
        id=uuid.uuid4().hex,
        metric=memory.metric,
        scale=memory.scale,
        normalize=bool(memory.normalize),
        width=memory.references.shape[1],
        rule=rule,
        names_weight=gallery.names.weight if gallery.names else 0.0,
        scoring=scoring,
    )
    codes = Codes.build(memory).to_bytes() if rule else b""
    return Fitted(fitted, gallery, codes, calibration, estimate, whole, graph)


def still_apt(probes: Iterable[Photo], classes: Iterable[ClassRow]) -> list[Photo]:
    """Leave out the strangers whose class has been enrolled since."""
    listed = list(probes)
    if not (labels := {probe.extra.decode() for probe in listed if probe.extra}):
        return listed
    enrolled = labels.intersection(row.label for row in classes)
    return [probe for probe in listed if probe.extra.decode() not in enrolled]


def calibrate_on_probes(
    probes: Sequence[Photo],
    judged: Iterable[Outcome],
    classes: int,
    score: str,
    rates: Rates,
) -> tuple[Calibration, Estimate | None]:
    known: list[Outcome] = []
    strangers: list[Outcome] = []
    guesses = []
    for probe, outcome in zip(probes, judged, strict=True):
        (strangers if probe.class_id is None else known).append(outcome)
        if probe.class_id is not None:
            guesses.append(Guess(probe.class_id, outcome.best))
    calibration = calibrate(known, score, strangers, rates.keep, rates.coverage)
    return calibration, from_separate(guesses, classes)


def rule_of(memory: Memory) -> Rule:
    """Return the one rule that the memory might follow."""
    return "mean" if memory.classes is None else "each"


def enrol(memory: Memory, vectors: np.ndarray, rule: Rule) -> np.ndarray:
    """Return one class's references, under the metric as it was fitted."""
    projected = project(memory, vectors)
    return projected.mean(0, keepdims=True) if rule == "mean" else projected


def _warn_if_blind(gallery: Gallery, support: Support) -> None:
    """An extreme option can leave a memory that is valid, and yet gives one answer to all."""
    vectors, classes = support.vectors[:SAMPLE], support.classes[:SAMPLE]  # In order of hash.
    named = [ranking.logits.argmax(1) for ranking in gallery.rankings(vectors)]
    if len(np.unique(np.concatenate(named))) == 1 < len(np.unique(classes)):
        log.warning(
            "This index gives enrolled photos of different classes all the same label. Check the "
            "head's options, and that the photos differ."
        )


def _not_enrolled(probes: Iterable[Photo], support: Support) -> list[Photo]:
    ordered = sorted(probes, key=lambda probe: probe.hash)
    enrolled = {probe.hash for probe in ordered}.intersection(support.hashes)
    return [probe for probe in ordered if probe.hash not in enrolled]


def _enrolment_rule(memory: Memory, support: Support) -> Rule | None:
    """Find how one class's references follow from its images alone: as their mean, or one each.

    Only then can a class be added without a refit. Other memories stay exact at any size, as do
    those with names, or with a reference for each view.
    """
    if memory.metric == "dot" or memory.bias is not None or support.names is not None:
        return None
    rule = rule_of(memory)
    if memory.classes is not None and not np.array_equal(
        np.bincount(memory.classes), np.bincount(support.classes)
    ):
        return None
    flat = support.flattened()
    for number in np.linspace(0, support.classes.max(), 20).astype(int):
        stored = memory.references[[number] if memory.classes is None else memory.classes == number]
        derived = enrol(memory, flat.vectors_of(number), rule)
        if np.linalg.norm(stored - derived) > 1e-3 * np.linalg.norm(stored):
            return None
    return rule
