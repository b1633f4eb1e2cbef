"""Keeping an index's levels wide enough for all of its deep photos."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import median

from fewvit.answering.live import LiveIndex
from fewvit.datasets.vetting import deep_extent, extents_of
from fewvit.encoders.cache import digest
from fewvit.encoders.ensemble import Embedded, Ensemble, all_readable
from fewvit.errors import FewvitError, log, plural
from fewvit.gallery.changes import Change, Ready, commit, refit
from fewvit.gallery.originals import Originals, all_photos
from fewvit.gallery.photos import store_patches
from fewvit.images.levels import EACH, Extent, Levels, widened
from fewvit.images.sources import Crop, ImageLike
from fewvit.store.connection import reading
from fewvit.store.schema import Photo
from fewvit.store.writer import Writer

FEWEST_GREYS = 3  # That a typical enrolled photo must keep.


def make_room(index: LiveIndex, images: Iterable[ImageLike]) -> None:
    """Widen the levels to hold these, and embed the index's deep photos again.

    Like a rebuild, this is no edit that can be undone.
    """
    if not (extents := extents_of(images)):
        return
    if index.manifest().build.levels != EACH:
        commit(index.path, lambda: _widening(index, extents))
    elif any(0 < 255 * each.contrast < FEWEST_GREYS * each.usual_white for each in extents):
        raise FewvitError(
            f"{index.path} is from an earlier release, and would see these deep photos as flat. "
            "Run `fewvit index rebuild` first."
        )


def _widening(index: LiveIndex, extents: Sequence[Extent]) -> Ready:
    with reading(index.path) as reader:
        revision, old = reader.revision, reader.manifest.build
        if not isinstance(levels := widened(old.levels, extents), Levels) or levels == old.levels:
            return Ready(revision, [])
        photos = all_photos(reader) if old.levels else []  # Without levels, none is deep.
    encoders = [encoder.with_levels(levels) for encoder in old.encoders]
    build, images = replace(old, id=digest(old.id, levels), encoders=encoders), {}
    if deep := _deep_ones(index, photos, levels):
        log.info(
            f"Widening the levels to {levels}, and embedding {plural(len(deep), 'photo')} again."
        )
        ensemble = index.ensemble(old).with_levels(levels).with_views(old.extra_views)
        images = dict(_embedded(ensemble, deep))

    def write(writer: Writer) -> None:
        writer.update(build=build)
        for photo, image in images.items():
            writer.replace_looks(photo, image.vectors, image.thumbnail)
            store_patches(writer, photo, image)

    if not any(photo.role in ("enrolled", "calibration", "unlabelled") for photo in images):
        return Ready(revision, [write])
    change = Change(images={photo.id: image for photo, image in images.items()})
    return Ready(revision, [write, refit(index.path, revision, change)])


def _deep_ones(index: LiveIndex, photos: Sequence[Photo], levels: Levels) -> dict[Photo, ImageLike]:
    originals, deep, contrasts = Originals(index.path), {}, []
    originals.find(photos)
    for photo in (each for each in photos if each.hash not in originals.lost):
        image = originals.files.get(photo.hash) or originals.content_of(photo)
        if extent := deep_extent(image.file if isinstance(image, Crop) else image):
            deep[photo] = image
            contrasts += [extent.contrast] if photo.role == "enrolled" and extent.contrast else []
    if contrasts and median(contrasts) * 255 < FEWEST_GREYS * (levels.white - levels.black):
        raise FewvitError(
            f"The new photos need the levels {levels}, on which the enrolled ones would be flat. "
            "Scale them alike, or keep them in another index."
        )
    return deep


def _embedded(ensemble: Ensemble, deep: dict[Photo, ImageLike]) -> Iterator[tuple[Photo, Embedded]]:
    """Only a photo that is enrolled, or that an undo may enrol, has views."""
    for photo, image in zip(
        deep, all_readable(list(ensemble.embed([*deep.values()]))), strict=True
    ):
        has_views = photo.role in ("enrolled", "dropped")
        yield photo, image if has_views else replace(image, vectors=image.vectors[:1])
