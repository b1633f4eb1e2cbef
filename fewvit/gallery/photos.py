"""From an embedded image to the rows that keep it, and where it came from."""

import os
import time
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

from fewvit.datasets.archives import is_zip
from fewvit.datasets.examples import Scene
from fewvit.datasets.paths import absolute, root_of, shown_path
from fewvit.encoders.ensemble import Embedded, all_readable, hash_of
from fewvit.images.decoding import short
from fewvit.images.sources import path_of
from fewvit.store.schema import SCENES, Origin, Photo, Role, fingerprint
from fewvit.store.writer import Writer


class Source(NamedTuple):
    """The DATA that photos came from. All data in memory is one source."""

    id: str
    root: Path | None = None
    is_folder: bool = False
    is_zip: bool = False  # Its files are only unpacked for a while, so the index keeps copies.

    @classmethod
    def of(cls, data: object) -> "Source":
        if (path := path_of(data)) is None:
            return IN_MEMORY
        name = fingerprint(os.path.realpath(path))
        return cls(name, root_of(path), Path(path).is_dir(), is_zip(path))

    def has_given(self, photo: Photo) -> bool:
        """A folder has given all that lies in it. Older formats recorded no source."""
        if photo.source == self.id:
            return True
        if not (self.root and photo.location and (self.is_folder or photo.source is None)):
            return False
        return file_at(photo.location).is_relative_to(self.root)


IN_MEMORY, BY_HAND = Source("memory"), Source("hand")


class NewScene(NamedTuple):
    """A scene on its way into an index. Its boxes go in as photos."""

    image: Embedded  # It has no vectors.
    role: Role

    @classmethod
    def of(cls, scene: Scene, role: Role | None = None) -> "NewScene":
        (image,) = all_readable([hash_of(scene.file)])
        image.group = scene.group or f"sha256:{short(image.hash)}"
        return cls(image, role or ("scene" if scene.boxes else "background"))


def photo_of(
    image: Embedded,
    photo_id: int,
    class_id: int | None,
    origin: Origin,
    source: Source = BY_HAND,
    role: Role = "enrolled",
) -> Photo:
    file = image.path or image.caption  # An open file's name may be a whole path too.
    path = shown_path(file, source.root, image.label) if file else f"sha256:{short(image.hash)}"
    return Photo(
        id=photo_id,
        role=role,
        class_id=class_id,
        hash=image.hash,
        box=image.box,
        label=None if source == BY_HAND else storable(image.label),
        group=storable(image.group) if image.group else None,
        added=int(time.time()),
        origin=origin,
        seen=1,
        path=storable(path),
        location=location_of(image.path) if image.path else None,
        source=source.id,
        file_hash=image.file_hash,
    )


def location_of(path: str) -> str:
    return absolute(path).as_uri()


def file_at(location: str) -> Path:
    """The reverse of `location_of`, which spells the path's bytes."""
    url = urlsplit(location)
    path = os.fsdecode(unquote_to_bytes(url.path))
    if url.netloc:  # A network share.
        return Path(f"//{url.netloc}{path}")
    return Path(path[1:] if Path(path[1:]).drive else path)


def store_image(writer: Writer, photo: Photo, image: Embedded) -> None:
    """Store a photo's vectors and pictures. One that calibrates or is unlabelled is never shown."""
    if photo.role not in SCENES:
        writer.add_vectors(photo.id, image.vectors)
    store_patches(writer, photo, image)
    is_shown = photo.role not in ("calibration", "unlabelled")
    if image.thumbnail and writer.manifest.build.thumbnails and is_shown:
        writer.add_thumbnail(photo, image.thumbnail)
    if image.pixels:
        writer.add_pixels(photo, fingerprint(image.pixels))
    if image.copy and not writer.copy(photo):
        writer.put_copy(photo, image.copy())


def store_patches(writer: Writer, photo: Photo, image: Embedded) -> None:
    """Those of an enrolled or a calibration photo wait for the fit, which chooses among them."""
    if image.patches and photo.role not in ("enrolled", "calibration"):
        writer.put_patches(photo.id, image.patches)


def storable(text: str) -> str:
    """A file's name need not be valid Unicode."""
    return text.encode(errors="backslashreplace").decode()
