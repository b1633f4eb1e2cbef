"""From an embedded image to the rows that keep it."""

import os
import time
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit

from fewvit.encoders.ensemble import Embedded
from fewvit.images.decoding import content_hash, short
from fewvit.store.schema import Origin, Photo, Picture, Role
from fewvit.store.writer import Writer


def photo_of(
    image: Embedded, photo_id: int, class_id: int | None, origin: Origin, role: Role = "enrolled"
) -> Photo:
    return Photo(
        id=photo_id,
        role=role,
        class_id=class_id,
        hash=image.hash,
        box=image.box,
        label=storable(image.label) if role == "calibration" and class_id is None else None,
        group=storable(image.group) if image.group else None,
        added=int(time.time()),
        origin=origin,
        seen=1,
        path=storable(image.path or image.caption or f"sha256:{short(image.hash)}"),
        location=location_of(image.path) if image.path else None,
        source=None,
        file_hash=image.file_hash,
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


def store_image(writer: Writer, photo: Photo, image: Embedded) -> None:
    """Store a photo's vectors and pictures. One that only calibrates is never shown."""
    writer.add_vectors(photo.id, image.vectors)
    if image.thumbnail and writer.manifest.build.thumbnails and photo.role != "calibration":
        writer.add_picture(Picture(photo.hash, photo.box, "thumbnail", image.thumbnail))
    if image.copy:
        writer.add_picture(Picture(photo.hash, photo.box, "copy", copy := image.copy()))
        if (alias := content_hash(copy)) != photo.hash:
            writer.add_picture(Picture(photo.hash, photo.box, "alias", alias.encode()))


def storable(text: str) -> str:
    """A file's name need not be valid Unicode."""
    return text.encode(errors="backslashreplace").decode()
