"""Calibrating on the probes, which are the photos that `index calibrate` was given."""

from collections.abc import Iterable, Mapping, Sequence

from fewvit.calibration.calibration import (
    Calibration,
    Outcome,
    Rates,
    calibrate,
    with_promise,
)
from fewvit.calibration.estimate import Estimate, Guess, from_separate
from fewvit.heads.support import Support
from fewvit.store.schema import ClassRow, Photo


def usable_probes(probes: Iterable[Photo], classes: Sequence[ClassRow]) -> list[Photo]:
    """Leave out those of an empty class, and the strangers whose class has been enrolled since."""
    ids, labels = {row.id for row in classes}, {row.label for row in classes}
    return [p for p in probes if (p.class_id in ids if p.class_id else p.label not in labels)]


def calibrate_on_probes(
    judged: Mapping[Photo, Outcome],
    classes: int,
    score: str,
    scale: float,
    rates: Rates,
    slack: float,
) -> tuple[Calibration, Estimate | None]:
    known = {probe: outcome for probe, outcome in judged.items() if probe.class_id is not None}
    strangers = [outcome for probe, outcome in judged.items() if probe.class_id is None]
    calibration = calibrate(
        [*known.values()], score, strangers, rates.keep, rates.coverage, slack=slack
    )
    independent = {(p.class_id, p.group or p.hash): outcome for p, outcome in judged.items()}
    guesses = [Guess(probe.class_id or 0, outcome.best) for probe, outcome in known.items()]
    promised = with_promise(calibration, [*independent.values()], scale, rates)
    return promised, from_separate(guesses, classes)


def not_enrolled(probes: Iterable[Photo], support: Support) -> list[Photo]:
    ordered = sorted(probes, key=lambda probe: probe.hash)
    enrolled = {probe.hash for probe in ordered}.intersection(support.hashes)
    return [probe for probe in ordered if probe.hash not in enrolled]
