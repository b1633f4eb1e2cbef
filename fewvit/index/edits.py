"""The edits of an index. Each says what changes, and `changes.make` does the rest."""

from collections.abc import Sequence
from pathlib import Path

from fewvit.calibration.calibration import FEWEST_IMAGES, MOST_IMAGES, Rates
from fewvit.calibration.exposure import Exposure
from fewvit.errors import FewvitError, complain, listing, log, plural
from fewvit.index.changes import Change, make
from fewvit.index.naming import embed_name
from fewvit.index.photos import photo_of, thumbnail_of
from fewvit.index.snapshot import require_build
from fewvit.index.storage.connection import reading
from fewvit.index.storage.reader import Reader
from fewvit.index.storage.records import ClassRow
from fewvit.index.storage.trials import read_exposure
from fewvit.runtime.embedding import Embedded


def add(path: Path, label: str, images: Sequence[Embedded]) -> int:
    name = embed_name(path, label)

    def plan(reader: Reader) -> Change:
        build = reader.manifest.build
        require_build(path, build, images)
        owner = reader.class_named(label) or ClassRow(
            reader.next_id("classes"), label, extra=name.vector_in(reader)
        )
        new: dict[str, Embedded] = {}
        for image in images:
            holders = {photo.class_id or 0 for photo in reader.photos_with(image.hash)}
            for other in reader.classes_numbered(holders - {owner.id})[:1]:
                log.warning(f"{image.path or 'An image'} is also enrolled as {other.label!r}.")
            if owner.id not in holders:
                new.setdefault(image.hash, image)
        if not new:
            return Change()
        numbered, exposure = (
            enumerate(new.values(), reader.next_id("photos")),
            read_exposure(reader),
        )
        return Change(
            classes=[owner._replace(photos=owner.photos + len(new))],
            photos=[
                photo_of(image, number, owner.id, "hand", exposure) for number, image in numbered
            ],
            pictures=[thumbnail_of(image) for image in new.values() if build.thumbnails],
        )

    return len(make(path, plan).photos)


def remove(path: Path, label: str) -> None:
    make(path, lambda reader: Change(removed=[reader.require_class(label).id]))


def rename(path: Path, old: str, new: str) -> None:
    with reading(path) as reader:
        reader.require_class(old)  # Before the text tower is loaded for nothing.
    name = embed_name(path, new)

    def plan(reader: Reader) -> Change:
        owner = reader.require_class(old)
        if new == old:
            return Change()
        if reader.class_named(new):
            raise FewvitError(
                f"The index already has a class {new!r}. Choose another name, or remove it."
            )
        renamed = owner._replace(label=new, extra=name.vector_in(reader))
        return Change(classes=[renamed], refit=renamed.extra != owner.extra)

    make(path, plan)


def refit(path: Path) -> None:
    make(path, lambda reader: Change(refit=True))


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
        numbered = enumerate(sorted(chosen, key=lambda image: image.hash), reader.next_id("photos"))
        probes = [
            photo_of(image, n, owners.get(image.label), "hand", exposure) for n, image in numbered
        ]
        return Change(probes=probes, rates=rates)

    make(path, plan)


def _usable_known(
    reader: Reader, known: Sequence[Embedded], owners: dict[str, int], strict: bool
) -> dict[str, Embedded]:
    """Return, by hash, the images of enrolled classes that are not themselves enrolled."""
    if absent := sorted({image.label for image in known} - owners.keys()):
        complain(
            f"Leaving out classes that are not enrolled: {listing(absent)}. Strangers go in "
            "--unknown.",
            strict,
        )
    if enrolled := {image.hash for image in known if reader.photos_with(image.hash)}:
        complain(
            f"Leaving out {plural(len(enrolled), 'enrolled image')}, which would flatter.", strict
        )
    return {i.hash: i for i in known if i.label in owners and i.hash not in enrolled}


def _not_trained_on(
    images: dict[str, Embedded], exposure: Exposure, strict: bool
) -> dict[str, Embedded]:
    unseen = {content: image for content, image in images.items() if not exposure.has_seen(content)}
    if seen := len(images) - len(unseen):
        complain(
            f"Leaving out {plural(seen, 'image')} that the model trained on, which would flatter.",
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
            f"{plural(count, 'image')} cannot vouch for these rates, so the shortlists may be "
            f"long and the threshold rough. Give at least {needed - 1}."
        )
