"""`index calibrate`: which photos become probes, on which every later fit is calibrated."""

from collections.abc import Sequence
from pathlib import Path

from fewvit.answering.snapshot import require_build
from fewvit.calibration.calibration import FEWEST_IMAGES, MOST_IMAGES, Rates
from fewvit.calibration.folds import Exposure
from fewvit.encoders.ensemble import Embedded
from fewvit.errors import FewvitError, complain, listing, log, plural
from fewvit.gallery.changes import Change, make
from fewvit.gallery.photos import photo_of
from fewvit.store.exposure import read_exposure
from fewvit.store.history import Rows
from fewvit.store.reader import Reader


def calibrate(
    path: Path,
    known: Sequence[Embedded],
    strangers: Sequence[Embedded],
    rates: Rates,
    strict: bool,
) -> None:
    """Keep the images' embeddings as probes, so that later edits can calibrate on them again."""

    def plan(reader: Reader) -> Change:
        require_build(path, reader.manifest.build, [*known, *strangers])
        labels = {image.label for image in (*known, *strangers)}
        owners = {label: row.id for label in labels if (row := reader.class_named(label))}
        exposure = read_exposure(reader)
        usable = _not_trained_on(_usable_known(reader, known, owners, strict), exposure, strict)
        _require_enough(len(usable), rates)
        if both := sorted({image.label for image in strangers} & owners.keys()):
            complain(f"Leaving out --unknown classes that are enrolled: {listing(both)}.", strict)
        others = {
            image.hash: image
            for image in strangers
            if image.label not in owners
            and image.hash not in usable
            and not reader.photos_with(image.hash)
        }
        others = _not_trained_on(others, exposure, strict)
        chosen = [side[key] for side in (usable, others) for key in sorted(side)[:MOST_IMAGES]]
        chosen.sort(key=lambda image: image.hash)
        images = dict(enumerate(chosen, reader.next_id("photos")))
        probes = [
            photo_of(i, n, owners.get(i.label), "hand", "calibration") for n, i in images.items()
        ]
        old = Rows((), list(reader.photos("calibration")), reader.manifest.rates)
        summary = f"calibrate on {plural(len(probes), 'photo')}"
        return Change(summary, old, Rows((), probes, rates), images)

    make(path, plan)


def _usable_known(
    reader: Reader, known: Sequence[Embedded], owners: dict[str, int], strict: bool
) -> dict[str, Embedded]:
    """Return, by hash, the images of enrolled classes that are not themselves enrolled."""
    if absent := sorted({image.label for image in known} - owners.keys()):
        complain(
            f"Leaving out classes that are not enrolled: {listing(absent)}. Give those as "
            "--unknown.",
            strict,
        )
    if enrolled := {image.hash for image in known if reader.photos_with(image.hash)}:
        complain(
            f"Leaving out {plural(len(enrolled), 'enrolled image')}. Calibration needs new ones.",
            strict,
        )
    return {i.hash: i for i in known if i.label in owners and i.hash not in enrolled}


def _not_trained_on(
    images: dict[str, Embedded], exposure: Exposure, strict: bool
) -> dict[str, Embedded]:
    unseen = {content: image for content, image in images.items() if not exposure.has_seen(content)}
    if seen := len(images) - len(unseen):
        complain(
            f"Leaving out {plural(seen, 'image')} that the model trained on. Calibration "
            "needs new ones.",
            strict,
        )
    return unseen


def _require_enough(count: int, rates: Rates) -> None:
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
