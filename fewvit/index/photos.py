"""From an embedded image to the rows that keep it."""

import time
from pathlib import Path
from typing import Literal

from fewvit.calibration.exposure import Exposure
from fewvit.data.images import short
from fewvit.index.storage.records import Photo, Picture, to_blob
from fewvit.runtime.embedding import Embedded

Origin = Literal["build", "hand"]


def photo_of(
    image: Embedded, photo_id: int, class_id: int | None, origin: Origin, exposure: Exposure
) -> Photo:
    return Photo(
        id=photo_id,
        class_id=class_id,
        hash=image.hash,
        box="",
        path=_storable(image.path or f"sha256:{short(image.hash)}"),
        location=Path(image.path).absolute().as_uri() if image.path else None,
        group=_storable(image.group) if image.group else None,
        added=int(time.time()),
        origin=origin,
        tuned=int(exposure.has_seen(image.hash)),
        embedding=to_blob(image.vector),
        extra=b"" if image.views is None else to_blob(image.views),
    )


def thumbnail_of(image: Embedded) -> Picture:
    return Picture(image.hash, "", "thumbnail", image.thumbnail)


def _storable(text: str) -> str:
    """A file's name need not be valid Unicode."""
    return text.encode(errors="backslashreplace").decode()
