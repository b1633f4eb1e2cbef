"""An index as a user looks at it: its facts, its photos, and a card for a notebook."""

from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from fewvit.display import Tile, card
from fewvit.errors import plural
from fewvit.index.advice import (
    describe_estimate,
    describe_tuning,
    why_no_estimate,
    why_uncalibrated,
)
from fewvit.index.audit import audit
from fewvit.index.storage.reader import Reader

CLASSES_SHOWN = 48


def facts(reader: Reader) -> dict[str, Any]:
    audit(reader)
    manifest, classes = reader.manifest, sorted(reader.classes(), key=lambda row: row.label)
    return {
        "classes": {row.label: row.photos for row in classes},
        "images": reader.count("photos"),
        "head": manifest.build.head,
        "backbone": manifest.build.backbone,
        "precision": manifest.build.precision,
        "precision_reason": manifest.build.reason,
        "approximate": manifest.rule is not None,
        "edits_since_refit": manifest.fit.edits if manifest.fit else 0,
        "calibration": asdict(manifest.calibration),
        "estimate": describe_estimate(reader),
        "why_no_estimate": why_no_estimate(reader),
        "extra_views": manifest.build.extra_views,
        "names_weight": manifest.names_weight,
        "tuning": describe_tuning(reader),
        "why_uncalibrated": why_uncalibrated(reader),
        "format": reader.format,
        "keep_photos": manifest.build.keep_photos,
        "data": {row.label: row.mapping for row in classes if row.mapping},
    }


def list_photos(reader: Reader, label: str | None) -> list[dict[str, Any]]:
    audit(reader)
    owners = list(reader.classes()) if label is None else [reader.require_class(label)]
    labels = {row.id: row.label for row in owners}
    records: list[dict[str, Any]] = [
        {"id": p.id, "label": labels[p.class_id or 0], "path": p.path, "group": p.group}
        for p in (reader.photos() if label is None else reader.photos_of(owners[0]))
    ]
    return sorted(records, key=lambda record: (record["label"], record["id"]))


def index_card(path: Path, reader: Reader) -> str:
    classes, estimate = reader.count("classes"), reader.manifest.estimate
    tiles = [
        Tile(reader.thumbnail(min(reader.photos_of(row))), f"{row.label} ({row.photos:,})")
        for row in islice(reader.classes(), CLASSES_SHOWN)
    ]
    lines = [f"And {classes - len(tiles):,} more."] if classes > len(tiles) else []
    if estimate:
        lines.append(f"Expect about {estimate.accuracy:.0%} right on later photos.")
    holds = f"{plural(reader.count('photos'), 'photo')} in {plural(classes, 'class')}"
    return card(f"{path.name}: {holds}", tiles, lines)
