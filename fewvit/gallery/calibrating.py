"""`index calibrate`: which photos become probes, on which every later fit is calibrated."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fewvit.answering.live import LiveIndex
from fewvit.answering.snapshot import require_build
from fewvit.calibration.bursts import with_bursts_grouped
from fewvit.calibration.calibration import FEWEST_IMAGES, MOST_IMAGES, Rates
from fewvit.datasets.archives import is_zip
from fewvit.datasets.examples import Dataset, Example
from fewvit.datasets.parts import load_parts
from fewvit.datasets.problems import Cause, Grade, Problem, judge, problems_of
from fewvit.datasets.reading import VALIDATION, Data, load_data, load_strangers
from fewvit.datasets.vetting import name_of
from fewvit.encoders.ensemble import Embedded, labelled, vectors_of
from fewvit.errors import FewvitError, log, plural
from fewvit.gallery.changes import Change, make
from fewvit.gallery.copies import intake
from fewvit.gallery.photos import Source, photo_of
from fewvit.heads.support import Support
from fewvit.store.connection import reading
from fewvit.store.history import Rows
from fewvit.store.memories import read_exposure
from fewvit.store.reader import Reader

NOT_ENROLLED = Cause("class", "that the index does not have", "Give each as --unknown")
NO_STRANGER = Cause("class", "of --unknown that the index has", "Take each out of --unknown")
ENROLLED = Cause("image", "that the index has", "Calibration needs new ones", Grade.REMARK)
TRAINED_ON = Cause("image", "that the model trained on", "Calibration needs new ones", Grade.REMARK)


def calibrate(
    index: LiveIndex,
    data: Data | None,
    unknown: Data | None,
    label_column: str | None,
    rates: Rates,
    strict: bool,
) -> None:
    own, others = _load(index.path, data, unknown, label_column)
    parts, report = (own.examples, others.examples), partial(judge, strict=strict)
    report(own.problems + others.problems + _unfit(index.path, *parts))
    with intake(index, "calibration", keep_photos=is_zip(data) or is_zip(unknown)) as take_in:
        known, strangers = (list(labelled(part, take_in(part), report)) for part in parts)
        _keep_probes(
            index.path, Source.of(unknown if data is None else data), known, strangers, rates
        )


def _load(
    path: Path, data: Data | None, unknown: Data | None, label_column: str | None
) -> tuple[Dataset, Dataset]:
    with reading(path) as reader:
        labels = [row.label for row in reader.classes()] if reader.manifest.build.inspector else []
    if labels:
        return load_parts(data, unknown, label_column, VALIDATION, labels, warily=True)
    if data is None:
        raise FewvitError("DATA is missing. Give labelled photos that are not enrolled.")
    return load_data(data, label_column, VALIDATION), load_strangers(unknown, label_column)


def _unfit(path: Path, known: Sequence[Example], strangers: Sequence[Example]) -> list[Problem]:
    """Return the problems of the images that `calibrate` will pass over."""
    with reading(path) as reader:
        owners, exposure = _owners(reader, [*known, *strangers]), read_exposure(reader)
        problems = problems_of(NOT_ENROLLED, sorted({e.label for e in known} - owners.keys()))
        problems += problems_of(NO_STRANGER, sorted({e.label for e in strangers} & owners.keys()))
        for number, example in enumerate([*known, *strangers]):
            if (is_enrolled := reader.photos_with(example.hash)) or exposure.has_seen(example.hash):
                cause = ENROLLED if is_enrolled else TRAINED_ON
                problems.append(Problem(cause, name_of(example.image, number)))
    return problems


def _keep_probes(
    path: Path,
    source: Source,
    known: Sequence[Embedded],
    strangers: Sequence[Embedded],
    rates: Rates,
) -> None:
    """Keep the images' embeddings as probes, so that later edits can calibrate on them again."""
    known, strangers = _with_bursts_grouped(known), _with_bursts_grouped(strangers)

    def plan(reader: Reader) -> Change:
        require_build(path, reader.manifest.build, [*known, *strangers])
        owners = _owners(reader, [*known, *strangers])
        usable = _new_ones(reader, [image for image in known if image.label in owners])
        others = [i for i in strangers if i.label not in owners and i.hash not in usable]
        sides = usable, _new_ones(reader, others)
        inspects = reader.manifest.build.inspector is not None
        _require_enough(len(usable), len(sides[1]), rates, inspects)
        chosen = [side[key] for side in sides for key in sorted(side)[:MOST_IMAGES]]
        images = dict(enumerate(sorted(chosen, key=lambda i: i.hash), reader.next_id("photos")))
        asked = (
            replace(rates, last_class=reader.next_id("classes") - 1) if rates.max_error else rates
        )
        probes = [
            photo_of(i, n, owners.get(i.label), "hand", source, "calibration")
            for n, i in images.items()
        ]
        old = Rows((), list(reader.photos("calibration")), reader.manifest.rates)
        summary = f"calibrate on {plural(len(probes), 'photo')}"
        return Change(summary, old, Rows((), probes, asked), images)

    make(path, plan)


def _with_bursts_grouped(images: Sequence[Embedded]) -> Sequence[Embedded]:
    """Near-copies must not pass for independent evidence of an error rate."""
    if not images:
        return images
    classes = np.unique([image.label for image in images], return_inverse=True)[1]
    hashes, groups = [image.hash for image in images], [image.group for image in images]
    support = Support(vectors_of(images), classes, hashes, groups=groups)
    groups = with_bursts_grouped(support, lambda row: images[row].thumbnail).groups or groups
    return [replace(image, group=group) for image, group in zip(images, groups, strict=True)]


def _owners(reader: Reader, images: Sequence[Example | Embedded]) -> dict[str, int]:
    rows = map(reader.class_named, {image.label for image in images})
    return {row.label: row.id for row in rows if row and row.answers}


def _new_ones(reader: Reader, images: Sequence[Embedded]) -> dict[str, Embedded]:
    """Return, by hash, those that are neither enrolled nor trained on."""
    exposure = read_exposure(reader)
    return {
        image.hash: image
        for image in images
        if not (reader.photos_with(image.hash) or exposure.has_seen(image.hash))
    }


def _require_enough(count: int, strangers: int, rates: Rates, inspects: bool) -> None:
    if inspects and rates.max_error and not strangers:
        raise FewvitError(
            "--max-error needs faulty parts too, as --unknown. Among good ones alone, no answer "
            "can be wrong."
        )
    if inspects and not rates.max_error:
        return  # Its enrolled photos are held out, to stand in for any that are lacking.
    if count < FEWEST_IMAGES:
        raise FewvitError(
            f"Calibration needs at least {FEWEST_IMAGES} images of enrolled classes that were "
            f"neither enrolled nor trained on, and found {count}."
        )
    if count + 1 < (needed := round(1 / (1 - max(rates.keep, rates.coverage)))):
        log.warning(
            f"{plural(count, 'image')} are too few for these rates, so the shortlists may be "
            f"long and the threshold rough. Give at least {needed - 1}."
        )
