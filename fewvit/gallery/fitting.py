"""Deriving the memory, the search codes and the calibration from the photos.

This is the slow part of a build or an edit, and touches no file. Its result depends on what is
enrolled, and not on the order in which it came.
"""

import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from fewvit.answering.codes import Codes
from fewvit.answering.fine_codes import FineCodes
from fewvit.calibration.calibration import (
    DEFAULT_KEEP,
    FEWEST_IMAGES,
    Calibration,
    Outcome,
    Rates,
    outcomes,
    usual_score,
    without_promise,
)
from fewvit.calibration.estimate import Estimate
from fewvit.calibration.folds import Exposure
from fewvit.calibration.holdout import (
    HeldOut,
    calibrate_on_enrolled,
    does_harm,
    estimate_on_enrolled,
    hold_out,
)
from fewvit.calibration.sifting import sifted
from fewvit.calibration.single import calibrate_on_singles
from fewvit.errors import log
from fewvit.gallery.inspecting import Inspection, Parts
from fewvit.gallery.probes import calibrate_on_probes, not_enrolled
from fewvit.heads.fitter import Fitter
from fewvit.heads.memory import Memory, project
from fewvit.heads.ranking import PATCHES, Gallery, lead_of
from fewvit.heads.support import Support
from fewvit.store.manifest import Fit, PileUse, Rule
from fewvit.store.memories import write_memory, write_whole_memory
from fewvit.store.patches import clear_patch_memories
from fewvit.store.schema import Photo
from fewvit.store.writer import Writer

SAMPLE = 16  # Photos.
LARGE = 50_000  # References. docs/benchmarks.md has the timings on each side of it.

Vectors = Mapping[Photo, np.ndarray]


@dataclass(frozen=True)
class Fitted:
    fit: Fit
    gallery: Gallery
    codes: tuple[bytes, bytes]  # Coarse and fine, if it is large.
    calibration: Calibration
    estimate: Estimate | None
    memory: Memory  # As the head made it.
    graph: bytes  # Of its `score`, if that answers and can be traced.
    support: Support
    pile: PileUse | None
    inspection: Inspection | None

    def write(self, writer: Writer) -> None:
        write_memory(writer, self.fit, self.gallery)
        if self.fit.scoring != "memory":
            write_whole_memory(writer, self.memory, self.gallery.ids, self.graph)
        for name, codes in zip(("codes", "fine codes"), self.codes, strict=True):
            writer.put_blob(name, codes)
        writer.update(calibration=self.calibration, estimate=self.estimate, estimated=True)
        writer.update(near_copies=self.support.near_copies, given_away=self.support.given_away)
        writer.update(pile=self.pile)
        (self.inspection.write if self.inspection else clear_patch_memories)(writer)


def fit(
    fitter: Fitter,
    support: Support,
    ids: np.ndarray,
    exposure: Exposure,
    slack: float,
    probes: Vectors | None = None,
    rates: Rates | None = None,
    unlabelled: Vectors | None = None,
    parts: Parts | None = None,
) -> Fitted:
    """Calibrate on the `probes` if enough of them are new to the index, and else on the support.

    With `parts`, it inspects.
    """
    probes, keep = probes or {}, rates.keep if rates else DEFAULT_KEEP
    usable = [p for p in not_enrolled(probes, support) if not exposure.has_seen(p.hash)]
    has_probes = rates and _are_enough(usable)
    # These come first, since two memories may not fit at once.
    held_out, pile = None, None
    if unlabelled:
        support, held_out, pile = _with_pile(fitter, support, exposure, keep, unlabelled, probes)
    if not (has_probes or held_out):
        held_out = hold_out(fitter, support, exposure, keep)
    whole, gallery = fitter.gallery(support, ids)
    scoring, graph = fitter.scoring(whole, support) if support.photographed else ("memory", b"")
    memory, large = gallery.memory, len(gallery.memory.references) >= LARGE
    rule = _enrolment_rule(memory, support) if large and scoring == "memory" else None
    score = usual_score(len(ids), own_logits=gallery.score is not None)
    score = "similarity" if gallery.names_alone and score == "image" else score
    _warn_if_blind(gallery, support)
    judged = _outcomes({probe: probes[probe] for probe in usable}, gallery, support, ids, large)
    winners = {probe: outcome.best for probe, outcome in judged.items()}
    if inspection := Inspection(parts, support, ids, winners, keep) if parts else None:
        found = inspection.familiarities.items()
        judged = {p: judged[p]._replace(familiarity={PATCHES: value}) for p, value in found}
    if rates and _are_enough(judged):
        calibration, estimate = calibrate_on_probes(
            judged, len(ids), PATCHES if parts else score, memory.scale, rates, slack
        )
    else:
        held_out = held_out or hold_out(fitter, support, exposure, keep)
        calibration, estimate = _on_enrolled(
            support, gallery, held_out, exposure, score, keep, slack
        )
        calibration = inspection.in_place_of(calibration) if inspection else calibration
        calibration = without_promise(calibration, rates)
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
    codes = b"", b""
    if rule:
        codes = Codes.build(memory).to_bytes(), FineCodes.build(memory).to_bytes()
    return Fitted(
        fitted, gallery, codes, calibration, estimate, whole, graph, support, pile, inspection
    )


def _are_enough(probes: Iterable[Photo]) -> bool:
    return sum(probe.class_id is not None for probe in probes) >= FEWEST_IMAGES


def _outcomes(
    probes: Vectors, gallery: Gallery, support: Support, ids: np.ndarray, in_bulk: bool
) -> dict[Photo, Outcome]:
    numbers = {class_id: number for number, class_id in enumerate(ids.tolist())}
    vectors = np.array([*probes.values()])
    judged = outcomes(
        gallery.rankings(vectors, in_bulk),
        [probe.class_id for probe in probes],
        vectors,
        lambda class_id: support.vectors_of(numbers[class_id]),
    )
    return dict(zip(probes, judged, strict=True))


def _on_enrolled(
    support: Support,
    gallery: Gallery,
    held_out: HeldOut,
    exposure: Exposure,
    score: str,
    keep: float,
    slack: float,
) -> tuple[Calibration, Estimate | None]:
    sizes, lead = np.bincount(support.classes), lead_of(gallery, support)
    calibration = calibrate_on_enrolled(held_out, sizes, lead, score, keep, slack)
    if calibration.kind == "none" and support.photographed and exposure.unseen(support).all():
        calibration = calibrate_on_singles(support, lead, keep)
    if support.given_away or gallery.names_alone:  # Held-out photos would mislead.
        return calibration, None
    estimate = estimate_on_enrolled(held_out, sizes)
    return calibration, estimate and estimate.with_ids(gallery.ids)


def _with_pile(
    fitter: Fitter,
    support: Support,
    exposure: Exposure,
    keep: float,
    unlabelled: Vectors,
    probes: Vectors,
) -> tuple[Support, HeldOut | None, PileUse]:
    """Give the support the pile, unless enrolled photos fare worse for it when they are held out.

    The probes have no say, since a promise holds only for a memory that they did not choose.
    """
    labelled = {*support.hashes, *(probe.hash for probe in probes)}
    others = {p.hash: vector for p, vector in unlabelled.items() if p.hash not in labelled}
    if not (pile := sifted(support, [*others], np.array([*others.values()]), [*probes.values()])):
        return support, None, PileUse(0)
    taught = replace(support, pile=pile)
    without, with_pile = (hold_out(fitter, each, exposure, keep) for each in (support, taught))
    if does_harm(without, with_pile):
        return support, without, PileUse(0, did_harm=True)
    return taught, with_pile, PileUse(len(pile.hashes))


def enrol(memory: Memory, vectors: np.ndarray, rule: Rule) -> np.ndarray:
    """Return one class's references, under the metric as it was fitted."""
    projected = project(memory, vectors)
    return projected.mean(0, keepdims=True) if rule == "mean" else projected


def _warn_if_blind(gallery: Gallery, support: Support) -> None:
    """An extreme option can leave a memory that is valid, and yet gives one answer to all."""
    vectors, classes = support.vectors[:SAMPLE], support.classes[:SAMPLE]  # In order of hash.
    rankings = gallery.rankings(vectors, in_bulk=True)
    named = {best for ranking in rankings for best in ranking.logits.argmax(1).tolist()}
    if len(named) == 1 < len(np.unique(classes)):
        log.warning(
            "This index gives enrolled photos of different classes all the same label. Check the "
            "head's options, and that the photos differ."
        )


def _enrolment_rule(memory: Memory, support: Support) -> Rule | None:
    """Find how one class's references follow from its images alone: as their mean, or one each.

    Only then can a class be added without a refit. Other memories stay exact at any size, as do
    those with names, with a pile, or with a reference for each view.
    """
    if memory.metric == "dot" or memory.bias is not None or support.names is not None:
        return None
    if support.pile:
        return None
    rule: Rule = "mean" if memory.classes is None else "each"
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
