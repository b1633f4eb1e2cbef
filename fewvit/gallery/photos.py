"""From an embedded image to the rows that keep it."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal
from urllib.parse import unquote_to_bytes, urlsplit

from fewvit.calibration.folds import Exposure
from fewvit.encoders.embedding import Embedded
from fewvit.images.decoding import content_hash, short
from fewvit.store.schema import Photo, Picture, to_blob

Origin = Literal["build", "sync", "hand", "collected"]


def photo_of(
    image: Embedded, photo_id: int, class_id: int | None, origin: Origin, exposure: Exposure
) -> Photo:
    return Photo(
        id=photo_id,
        class_id=class_id,
        hash=image.hash,
        box=image.box,
        path=storable(image.path or image.caption or f"sha256:{short(image.hash)}"),
        location=location_of(image.path) if image.path else None,
        group=storable(image.group) if image.group else None,
        added=int(time.time()),
        origin=origin,
        tuned=int(exposure.has_seen(image.hash)),
        embedding=to_blob(image.vector),
        extra=b"" if image.views is None else to_blob(image.views),
    )


def location_of(path: str) -> str:
    return Path(os.path.abspath(path)).as_uri()  # noqa: PTH100 (`resolve` would follow links)


def file_at(location: str) -> Path:
    """The reverse of `location_of`, which spells the path's bytes."""
    url = urlsplit(location)
    path = os.fsdecode(unquote_to_bytes(url.path))
    if url.netloc:  # A network share.
        return Path(f"//{url.netloc}{path}")
    return Path(path[1:] if Path(path[1:]).drive else path)


def pictures_of(image: Embedded, thumbnails: bool) -> Iterator[Picture]:
    if thumbnails:
        yield Picture(image.hash, image.box, "thumbnail", image.thumbnail)
    if image.copy:
        yield Picture(image.hash, image.box, "copy", copy := image.copy())
        if (alias := content_hash(copy)) != image.hash:
            yield Picture(image.hash, image.box, "alias", alias.encode())


def storable(text: str) -> str:
    """A file's name need not be valid Unicode."""
    return text.encode(errors="backslashreplace").decode()
