"""Enrolled photos that are likely to be in the wrong class."""

from pathlib import Path
from typing import Any

from fewvit.calibration.suspects import find_suspects
from fewvit.errors import StateError
from fewvit.gallery.fitting import read_support
from fewvit.heads.fitter import Fitter
from fewvit.store.connection import reading
from fewvit.store.exposure import read_exposure

MOST_PHOTOS = 50_000  # The search takes five fits, and scores every photo against every class.


def suspects(path: Path) -> list[dict[str, Any]]:
    with reading(path) as reader:
        if reader.count("classes") < 2:
            return []
        if reader.count("enrolled") > MOST_PHOTOS:
            raise StateError(
                f"The search for mislabelled photos takes up to {MOST_PHOTOS:,} photos, and {path} "
                "has more. Run `fewvit check --embed` on parts of its data."
            )
        classes, photos = {row.id: row for row in reader.classes()}, list(reader.photos())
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
