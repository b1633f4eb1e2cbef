"""The boxes that another detector found, for `predict --boxes`. Their labels do not matter."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from fewvit.datasets.formats import yolo
from fewvit.datasets.formats.locator import Catalogue, Locator, folded
from fewvit.datasets.formats.reading import TABLES, TOOLS, explaining
from fewvit.datasets.formats.sidecars import READERS
from fewvit.datasets.formats.source import Row, Source
from fewvit.datasets.formats.table import ANY_LABEL
from fewvit.errors import FewvitError, listing, log, plural
from fewvit.images.decoding import UnreadableError, upright_size
from fewvit.images.sources import Crop

WITH_SCORE = 6  # The numbers on a YOLO detector's line.


def boxes_in(images: Sequence[Path], labels: Path) -> list[Crop | Path]:
    """`labels` is one file, or a folder with one per image. An unreadable image stays whole."""
    catalogue, rows = Catalogue(images), defaultdict[str, list[Row]](list)
    files = [labels]
    if labels.is_dir():
        readable = (file for file in sorted(labels.iterdir()) if file.suffix.lower() in READERS)
        files = [file for file in readable if folded(file.stem) in catalogue.by_name]
    for file in files:
        with explaining(file):
            for image, row in _rows_of(Source(file, Locator(file, catalogue)), catalogue):
                rows[os.path.realpath(image)].append(row._replace(where=f"{file}, {row.where}"))
    if not rows:
        raise FewvitError(f"{labels} names none of these images. Check the names in it.")
    parts = {image: list(_parts_of(image, rows[os.path.realpath(image)])) for image in images}
    if bare := [image for image, own in parts.items() if not own]:
        log.warning(f"{labels} has no box in {plural(len(bare), 'image')}: {listing(bare, 5)}.")
    return [part for own in parts.values() for part in own]


def _rows_of(source: Source, catalogue: Catalogue) -> Iterator[tuple[Path, Row]]:
    is_named_after = catalogue.by_name.get(folded(source.path.stem), [])
    found = None
    if source.suffix == ".txt" and is_named_after:
        widths = {len(line.split()) for line in source.text.splitlines()} - {0}
        found = yolo.read(source, box_only=widths == {WITH_SCORE})
    found = found or next(filter(None, (read(source, None) for read in TOOLS)), None)
    if not (found := found or next(filter(None, (r(source, ANY_LABEL) for r in TABLES)), None)):
        raise ValueError("it is in no format that fewvit reads. Export it as COCO, YOLO or CSV.")
    names = {str(row.file) for row in found.rows}
    located = source.locator.find_all(names)
    for row in found.rows:
        images = is_named_after if is_named_after and len(names) == 1 else located[str(row.file)]
        if len(images) > 1:
            raise ValueError(f"{row.where} could mean {listing(images, 3, ' or ')}.")
        yield from ((image, row) for image in images)


def _parts_of(image: Path, rows: Sequence[Row]) -> Iterator[Crop | Path]:
    try:
        size = upright_size(image)
    except UnreadableError:
        yield image
        return
    for row in rows:
        try:
            if row.problem:
                raise ValueError(row.problem)
            box = row.region and row.region.in_pixels(*size)
        except ValueError as error:
            raise FewvitError(f"Cannot use {row.where}: {error}") from None
        if box:
            yield Crop(image, box)
