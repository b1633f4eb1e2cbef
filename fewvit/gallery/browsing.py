"""An index as a user looks at it: its facts, its photos, and a card for a notebook."""

from collections.abc import Mapping
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from fewvit.errors import MissingError, plural
from fewvit.gallery import health
from fewvit.gallery.inbox import INBOX_LIMIT
from fewvit.images.budget import room_for
from fewvit.images.decoding import THUMBNAIL, open_image, thumbnail
from fewvit.images.levels import Levels
from fewvit.images.sources import Box
from fewvit.results import Tile, card
from fewvit.store.connection import reading
from fewvit.store.reader import Page, Reader
from fewvit.store.schema import SCENES, ClassRow, Photo

CLASSES_SHOWN = 48
SHOWN = ("name", "backbone", "revision", "width", "weight", "precision", "reason")  # Of an encoder.


def facts(reader: Reader) -> dict[str, Any]:
    manifest = reader.manifest
    classes = sorted(reader.answering_classes(), key=lambda row: row.label)
    idle = [row for row in reader.empty_classes() if row.mapping and not row.answers]
    main, levels = manifest.build.encoders[0], manifest.build.levels
    return {
        "classes": {row.label: row.photos for row in classes},
        "images": reader.count("enrolled"),
        "head": manifest.build.head,
        "scoring": manifest.scoring,
        "backbone": main.backbone,
        "precision": main.precision,
        "precision_reason": main.reason,
        "encoders": [
            {key: getattr(each, key) for key in SHOWN} for each in manifest.build.encoders
        ],
        "approximate": manifest.rule is not None,
        "edits_since_refit": manifest.fit.edits if manifest.fit else 0,
        "calibration": asdict(manifest.calibration),
        "estimate": health.describe_estimate(reader),
        "why_no_estimate": health.why_no_estimate(reader),
        "extra_views": manifest.build.extra_views,
        "any_angle": manifest.build.any_angle,
        "unlabelled": health.describe_pile(reader),
        "names_weight": manifest.names_weight,
        "tuning": health.describe_tuning(reader),
        "scenes": _scenes(reader),
        "finder": health.describe_finder(reader),
        "inspection": health.describe_inspection(reader),
        "why_uncalibrated": health.why_uncalibrated(reader),
        "why_nothing_is_sure": health.why_nothing_is_sure(manifest.calibration),
        "levels": list(levels[:2]) if isinstance(levels, Levels) else None,
        "format": reader.saved_format,
        "keep_photos": manifest.build.keep_photos,
        "data": {row.label: row.mapping for row in classes if row.mapping},
        "empty_classes": {row.label: row.mapping for row in idle},
    }


def _scenes(reader: Reader) -> int:
    return sum(map(reader.count, SCENES))


def list_photos(reader: Reader, label: str | None) -> list[dict[str, Any]]:
    owners = list(reader.classes()) if label is None else [reader.require_class(label)]
    labels = {row.id: row.label for row in owners}
    photos = reader.photos() if label is None else reader.photos_of(owners[0])
    records = [record_of(photo, labels) for photo in photos]
    return sorted(records, key=lambda record: (record["label"], record["id"]))


def record_of(photo: Photo, labels: Mapping[int, str]) -> dict[str, Any]:
    label = labels[photo.class_id or 0]
    record = {"id": photo.id, "label": label, "path": photo.path, "group": photo.group}
    return record | ({"box": list(Box.parse(photo.box))} if photo.box else {})


def page_of_classes(
    reader: Reader, page: Page, label: str | None, fewer_than: int | None, samples: int
) -> dict[str, Any]:
    def record(row: ClassRow) -> dict[str, Any]:
        shown = {"label": row.label, "images": row.photos, "data": row.mapping}
        if samples:
            photos, _ = reader.page_of_photos(Page("", samples, 0), row)
            shown["samples"] = [photo.id for photo in photos]
        return shown

    rows, total = reader.page_of_classes(page, label, fewer_than)
    return {"classes": list(map(record, rows)), "total": total}


def page_of_photos(reader: Reader, page: Page, label: str | None) -> dict[str, Any]:
    owner = None if label is None else reader.require_class(label)
    photos, total = reader.page_of_photos(page, owner)
    owners = reader.classes_numbered({photo.class_id or 0 for photo in photos})
    labels = {row.id: row.label for row in owners}
    return {"photos": [record_of(photo, labels) for photo in photos], "total": total}


def thumbnail_of(path: Path, photo_id: int, side: int) -> bytes:
    """The stored thumbnail is small, so a larger one comes from the kept copy if there is one."""
    with reading(path) as reader:
        if not (photo := reader.photo(photo_id) or reader.photo(photo_id, "inbox")):
            raise MissingError(f"The index has no photo {photo_id}.")
        small, levels = reader.thumbnail(photo), reader.manifest.build.levels
        copy = reader.copy(photo) if side > THUMBNAIL or not small else None
    if small and not copy and side >= THUMBNAIL:
        return small
    if not (picture := copy or small):
        raise MissingError(f"Photo {photo_id} has no picture: the index keeps no thumbnails.")
    with room_for(picture, side):
        return thumbnail(open_image(picture, side, levels), side)


def status(reader: Reader) -> dict[str, Any]:
    edits = [reader.edit(number) for number in reader.edit_ids()[-1:]]
    return {
        "revision": reader.revision,
        "classes": reader.manifest.classes,
        "images": reader.count("enrolled"),
        "scenes": _scenes(reader),
        "finder": health.describe_finder(reader),
        "inspects": reader.manifest.build.inspector is not None,
        "inbox": reader.count("inbox"),
        "inbox_limit": INBOX_LIMIT,
        "last_edit": {"id": edits[0].id, "summary": edits[0].summary} if edits else None,
    }


def index_card(path: Path, reader: Reader) -> str:
    classes, estimate = reader.manifest.classes, reader.manifest.estimate
    tiles = [
        Tile(reader.thumbnail(min(reader.photos_of(row))), f"{row.label} ({row.photos:,})")
        for row in islice(reader.classes(), CLASSES_SHOWN)
    ]
    tiles += [
        Tile(None, row.label) for row in reader.name_only_classes()[: CLASSES_SHOWN - len(tiles)]
    ]
    lines = [f"And {classes - len(tiles):,} more."] if classes > len(tiles) else []
    if estimate:
        lines.append(f"Expect about {estimate.accuracy:.0%} right on later photos.")
    holds = f"{plural(reader.count('enrolled'), 'photo')} in {plural(classes, 'class')}"
    return card(f"{path.name}: {holds}", tiles, lines)
