"""Enrolled photos that are likely to be in the wrong class."""

from pathlib import Path
from typing import Any

from fewvit.errors import StateError
from fewvit.gallery.fitting import stored_fitter, support_of
from fewvit.store.connection import reading
from fewvit.store.networks import read_exposure

MOST_PHOTOS = 50_000  # The search takes five fits, and scores every photo against every class.


def suspects(path: Path) -> list[dict[str, Any]]:
    with reading(path) as reader:
        if reader.count("classes") < 2:
            return []
        if reader.count("photos") > MOST_PHOTOS:
            raise StateError(
                f"The search for mislabelled photos takes up to {MOST_PHOTOS:,} photos, and {path} "
                "has more. Run `fewvit check --embed` on parts of its data."
            )
        classes, photos = {row.id: row for row in reader.classes()}, list(reader.photos())
        make_fitter, trials = stored_fitter(reader), read_exposure(reader).trials
        support, ids = support_of(photos, reader.manifest.build, classes.values())
    from fewvit.calibration.suspects import find_suspects

    by_content = {(photo.hash, photo.class_id): photo for photo in photos}
    records = []
    for row, likely, probability, _ in find_suspects(make_fitter(), support, trials):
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
