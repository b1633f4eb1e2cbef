"""`index calibrate`: which photos become probes, on which every later fit is calibrated."""

from collections.abc import Sequence
from pathlib import Path

from fewvit.answering.snapshot import require_build
from fewvit.calibration.calibration import FEWEST_IMAGES, MOST_IMAGES, Rates
from fewvit.encoders.ensemble import Embedded
from fewvit.errors import FewvitError, complain, listing, log, plural
from fewvit.gallery.changes import Change, make
from fewvit.gallery.photos import Source, photo_of
from fewvit.store.history import Rows
from fewvit.store.memories import read_exposure
from fewvit.store.reader import Reader

Images = Sequence[Embedded]


def calibrate(
    path: Path, source: Source, known: Images, strangers: Images, rates: Rates, strict: bool
) -> None:
    """Keep the images' embeddings as probes, so that later edits can calibrate on them again."""

    def plan(reader: Reader) -> Change:
        require_build(path, reader.manifest.build, [*known, *strangers])
        labels = {image.label for image in (*known, *strangers)}
        owners = {
            row.label: row.id for row in map(reader.class_named, labels) if row and row.photos
        }
        if absent := listing(sorted({image.label for image in known} - owners.keys())):
            remedy = "Give those as --unknown."
            complain(f"Leaving out classes that are not enrolled: {absent}. {remedy}", strict)
        usable = _new_ones(reader, [image for image in known if image.label in owners], strict)
        _require_enough(len(usable), rates)
        if both := sorted({image.label for image in strangers} & owners.keys()):
            complain(f"Leaving out --unknown classes that are enrolled: {listing(both)}.", strict)
        others = [i for i in strangers if i.label not in owners and i.hash not in usable]
        sides = usable, _new_ones(reader, others, strict)
        chosen = [side[key] for side in sides for key in sorted(side)[:MOST_IMAGES]]
        images = dict(enumerate(sorted(chosen, key=lambda i: i.hash), reader.next_id("photos")))
        probes = [
            photo_of(i, n, owners.get(i.label), "hand", source, "calibration")
            for n, i in images.items()
        ]
        old = Rows((), list(reader.photos("calibration")), reader.manifest.rates)
        summary = f"calibrate on {plural(len(probes), 'photo')}"
        return Change(summary, old, Rows((), probes, rates), images)

    make(path, plan)


def _new_ones(reader: Reader, images: Images, strict: bool) -> dict[str, Embedded]:
    """Return, by hash, those that are neither enrolled nor trained on."""
    by_hash, remedy = {image.hash: image for image in images}, "Calibration needs new ones."
    if enrolled := set(filter(reader.photos_with, by_hash)):
        complain(f"Leaving out {plural(len(enrolled), 'enrolled image')}. {remedy}", strict)
    if seen := set(filter(read_exposure(reader).has_seen, by_hash.keys() - enrolled)):
        count = plural(len(seen), "image")
        complain(f"Leaving out {count} that the model trained on. {remedy}", strict)
    return {content: by_hash[content] for content in by_hash.keys() - enrolled - seen}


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
