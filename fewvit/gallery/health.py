"""An index's health: its estimate, the step most likely to help, and likely wrong labels."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from fewvit.calibration.calibration import FEWEST_IMAGES, MOST_IMAGES, Calibration
from fewvit.calibration.estimate import Estimate
from fewvit.calibration.limits import odd_ones
from fewvit.calibration.promise import photos_needed
from fewvit.calibration.suspects import find_suspects
from fewvit.encoders.finder import Finder
from fewvit.errors import StateError, listing, log, plural
from fewvit.gallery.supports import read_support
from fewvit.heads.fitter import Fitter
from fewvit.settings import DEFAULT_BACKBONE, SCRATCH_BACKBONES
from fewvit.store.connection import reading
from fewvit.store.manifest import PileUse
from fewvit.store.memories import read_exposure
from fewvit.store.patches import read_patch_memory
from fewvit.store.reader import Reader
from fewvit.store.schema import ClassRow

ENOUGH_PHOTOS = 5  # Per class. Up to here, each one adds several points.
NEARLY_PERFECT = 0.95
GOOD_FINDER = 0.7  # An average precision.
TRAINED_ON = "The model was trained on these photos. Run `fewvit index calibrate` on others."
NAMES_ONLY = (
    "A class with no photos cannot be tested on the enrolled ones. Run `fewvit index calibrate` on "
    "photos of each."
)
GIVEN_AWAY = (
    "The backgrounds give the classes away: each class has its own, so the index may go by that "
    "and not by the object. Add photos of each class on the other classes' backgrounds."
)
TOO_FEW_GOOD = (
    f"Inspecting takes at least {FEWEST_IMAGES} good photos of a class, and 20 serve well."
)
MOST_PHOTOS = 50_000  # The search takes five fits, and scores every photo against every class.


def describe_estimate(reader: Reader) -> dict[str, Any] | None:
    if (estimate := reader.manifest.estimate) is None:
        return None
    ids = {class_id for *pair, _ in estimate.confused for class_id in pair}
    labels = {row.id: row.label for row in reader.classes_numbered(ids)}
    confused = [
        {"labels": sorted([labels[first], labels[second]]), "images": count}
        for first, second, count in estimate.confused
    ]
    return {
        "accuracy": estimate.accuracy,
        "interval": estimate.interval,
        "images": estimate.images,
        "confused": confused,
        "next_step": _next_step(reader, estimate, confused),
    }


def why_no_estimate(reader: Reader) -> str | None:
    """Say what is missing, and how to supply it."""
    manifest = reader.manifest
    if manifest.estimate:
        return None
    if manifest.classes < 2 and manifest.build.inspector:
        return (
            "Good parts alone cannot show how many faults it catches. Test it on faulty ones, with "
            "`fewvit evaluate --unknown`."
        )
    if manifest.classes < 2:
        return "An estimate needs two classes. Add another with `fewvit index add`."
    if not manifest.estimated:
        return "This index predates estimates. Run `fewvit index refit`."
    if manifest.calibration.kind == "separate":
        return "Calibrate again, on photos of most classes that the model was not trained on."
    if manifest.given_away:
        return GIVEN_AWAY
    if reader.count("names only"):
        return NAMES_ONLY
    if _holds_trained_photos(reader):
        return TRAINED_ON
    if manifest.near_copies:
        return _repeats(reader)
    flags = ", and try --recipe accurate --names" if _is_fast(reader) else ""
    return f"Most classes need several photos, from different groups. Add more to each{flags}."


def why_uncalibrated(reader: Reader) -> str | None:
    if reader.manifest.calibration.kind != "none":
        return None
    if reader.manifest.build.inspector:
        return TOO_FEW_GOOD
    if reader.count("names only"):
        return NAMES_ONLY
    if _holds_trained_photos(reader):
        return TRAINED_ON
    if reader.manifest.near_copies:
        return _repeats(reader)
    return (
        "Calibration needs classes with several photos, from different groups. Add photos, or "
        "run `fewvit index calibrate`."
    )


def why_nothing_is_sure(calibration: Calibration) -> str | None:
    """Say why the error rate that was asked for cannot be promised, unless it can."""
    if (error := calibration.max_error) is None or calibration.sure_above is not None:
        return None
    news = f"An error of at most {100 * error:g}% cannot be promised, so no answer is sure."
    count, needed = calibration.independent or 0, photos_needed(error)
    if count < needed:
        return (
            f"{news} That takes at least {needed:,} calibration photos that are not near-copies, "
            f"and there are {count:,}. Twice as many usually serve."
        )
    return (
        f"{news} Even the surest of the {count:,} calibration photos are too few, or too often "
        f"wrong: it takes {needed:,} right in a row, or more with errors among them. Check their "
        "labels, give more of them, enrol more photos, or allow a higher error."
    )


def describe_pile(reader: Reader) -> dict[str, Any] | None:
    if not (photos := reader.count("unlabelled")):
        return None
    use, why = reader.manifest.pile or PileUse(0), None
    if use.did_harm:
        why = "It did not help: held-out photos were named worse with it."
    elif reader.count("classes") < 2:
        why = "It helps only once two classes have photos."
    elif not use.photos:
        why = "It would not help: too few of its photos are new, and like the enrolled ones."
    return {"photos": photos, "used": use.photos, "why_left_out": why}


def describe_tuning(reader: Reader) -> dict[str, Any] | None:
    if (tuning := reader.manifest.tuning) is None:
        return None
    return asdict(tuning) | {"added_since": reader.count_photos_after(reader.manifest.last_built)}


def describe_finder(reader: Reader) -> dict[str, Any] | None:
    if (finder := reader.manifest.finder) is None:
        return None
    shown = {key: value for key, value in asdict(finder).items() if key not in ("graph", "framing")}
    return shown | {"advice": _finder_advice(finder)}


def describe_inspection(reader: Reader) -> dict[str, Any] | None:
    if (inspector := reader.manifest.build.inspector) is None:
        return None
    limits, patches, odd = {}, 0, []
    for row in (classes := sorted(reader.classes(), key=lambda row: row.label)):
        memory = read_patch_memory(reader, row.id)
        limits[row.label], patches = reader.manifest.limit_of(row.id), patches + len(memory.codes)
        if limits[row.label] and (judged := list(memory.judged)):
            photos = {photo.hash: photo for photo in reader.photos_of(row)}
            strange = (photos[judged[place]] for place in odd_ones(memory.distances))
            odd += [{"id": photo.id, "label": row.label, "path": photo.path} for photo in strange]
    advice = list(_inspection_advice([row for row in classes if not limits[row.label]], odd))
    shown = {"backbone": inspector.backbone, "precision": inspector.precision, "patches": patches}
    return shown | {"limits": limits, "odd": odd, "advice": advice}


def _inspection_advice(idle: Sequence[ClassRow], odd: list[dict[str, Any]]) -> Iterator[str]:
    if thin := [repr(row.label) for row in idle if row.photos < FEWEST_IMAGES]:
        yield f"Parts of {listing(thin, 5)} are not inspected yet. {TOO_FEW_GOOD}"
    if worn := [repr(row.label) for row in idle if row.photos >= FEWEST_IMAGES]:
        yield (
            f"Parts of {listing(worn, 5)} are not inspected, since too few photos there have all "
            "their patches stored. Run `fewvit index rebuild` first."
        )
    if odd:
        paths = listing([photo["path"] for photo in odd], 5)
        yield f"Unlike the other good photos: {paths}. If faulty, drop it, or such faults pass."


def warn_of_weaknesses(path: Path) -> None:
    """Say what whoever has just built an index must know before relying on it."""
    with reading(path) as reader:
        finder, advice = reader.manifest.finder, why_no_estimate(reader)
        if reason := why_uncalibrated(reader):
            log.warning(f'This index never says "unknown", and its confidence is a guess. {reason}')
    if advice == GIVEN_AWAY:
        log.warning(advice)
    warn_of_idle_pile(path)
    if finder and finder.has_learned_nothing:
        log.warning(_finder_advice(finder))


def warn_of_idle_pile(path: Path) -> None:
    with reading(path) as reader:
        if (pile := describe_pile(reader)) and pile["why_left_out"]:
            log.warning(f"The pile of unlabelled photos is left out. {pile['why_left_out']}")


def _finder_advice(finder: Finder) -> str | None:
    if finder.average_precision is None:
        return "No scene could be held out to test the finder. Box objects in several more scenes."
    if finder.has_learned_nothing:
        return (
            "The finder has learned next to nothing, so do not trust its boxes or counts. It needs "
            "objects with clear edges, and tight boxes around all of them in ten scenes or more."
        )
    if finder.average_precision < GOOD_FINDER:
        return "The finder misses many objects, or boxes them loosely. Box more scenes, in full."
    return None


def _repeats(reader: Reader) -> str:
    return (
        f"Near-copies of one shot count as one group, and {reader.manifest.near_copies:,} of the "
        f"{reader.count('enrolled'):,} photos repeat another. Most classes need several photos, "
        "from different groups. Add some from another angle, place or day."
    )


def _holds_trained_photos(reader: Reader) -> bool:
    """Whether that, and not a lack of photos, keeps most classes from being judged."""
    exposure = read_exposure(reader)
    if not exposure.trained_on or 2 * reader.count_classes_under(2) > reader.count("classes"):
        return False
    return any(exposure.has_seen(photo.hash) for photo in islice(reader.photos(), MOST_IMAGES))


def _is_fast(reader: Reader) -> bool:
    """Whether it has the small backbone as it came, for which the accurate recipe is a cure."""
    build = reader.manifest.build
    is_small = build.encoders[0].backbone == DEFAULT_BACKBONE and not build.inspector
    return is_small and not read_exposure(reader).trained_on


def _next_step(reader: Reader, estimate: Estimate, confused: list[dict[str, Any]]) -> str:
    if estimate.flattered:
        return "Many photos look much alike, so the interval is wide. Add more varied ones."
    if estimate.accuracy < NEARLY_PERFECT:
        if _is_fast(reader):
            return (
                "Run `fewvit index rebuild` with --recipe accurate --tune. It usually helps a lot."
            )
        if thin := reader.count_classes_under(ENOUGH_PHOTOS):
            return f"Add photos to the {plural(thin, 'class')} with fewer than {ENOUGH_PHOTOS}."
        backbone = reader.manifest.build.encoders[0].backbone
        if reader.manifest.tuning is None and backbone not in SCRATCH_BACKBONES:
            return (
                "Run `fewvit index rebuild` with --tune, which learns from these photos in minutes."
            )
        if confused:
            first, second = confused[0]["labels"]
            return f"Add varied photos of {first!r} and {second!r}, and check their labels."
    if reader.manifest.calibration.kind != "separate":
        return "Take photos on another day, and run `fewvit index calibrate` on them."
    return "Test it on photos of other classes, with `fewvit evaluate --unknown`."


def suspects(path: Path) -> list[dict[str, Any]]:
    with reading(path) as reader:
        if reader.count("classes") < 2:
            return []
        if reader.count("enrolled") > MOST_PHOTOS:
            raise StateError(
                f"The search for mislabelled photos takes up to {MOST_PHOTOS:,} photos, and {path} "
                "has more. Run `fewvit check --embed` on parts of its data."
            )
        classes, photos = {row.id: row for row in reader.answering_classes()}, list(reader.photos())
        head, trials = reader.saved("head"), read_exposure(reader).trials
        support, ids = read_support(reader)

    by_content = {(photo.hash, photo.class_id): photo for photo in photos}
    records = []
    for row, likely, probability, _ in find_suspects(Fitter.load(head), support, trials):
        owner = classes[ids[support.classes[row]]]
        photo = by_content[support.hashes[row], owner.id]
        records.append(
            {
                "id": photo.id,
                "label": owner.label,
                "path": photo.path,
                "likely": classes[ids[likely]].label,
                "probability": probability,
            }
        )
    return records
