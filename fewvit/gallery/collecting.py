"""Keeping unknown and doubtful photos in the inbox, for someone to label later."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from fewvit.calibration.folds import Exposure
from fewvit.encoders.embedding import Embedded, embed
from fewvit.encoders.ensemble import Embedder
from fewvit.errors import FewvitError, log
from fewvit.gallery.copies import copy_of
from fewvit.gallery.originals import kept_copies
from fewvit.gallery.photos import photo_of, pictures_of
from fewvit.images.decoding import THUMBNAIL, open_image, thumbnail
from fewvit.images.sources import ImageLike
from fewvit.results import Prediction
from fewvit.store.audit import audit_for_edit
from fewvit.store.connection import reading, write_lock
from fewvit.store.manifest import Build
from fewvit.store.reader import Reader
from fewvit.store.schema import Photo, to_blob
from fewvit.store.writer import Writer

INBOX_LIMIT = 1000  # Photos. A full inbox takes no more.
DOUBTFUL_BELOW = 0.7  # Confidence.
PATIENCE = 1.0  # Seconds to wait for another writer.

_turn = threading.Lock()  # Threads queue here more fairly than at SQLite's lock.


class Collector:
    """It serves one stream of images."""

    def __init__(self, path: Path) -> None:
        self._path, self._patience = path, PATIENCE

    def offer(self, image: ImageLike, result: Embedded, answer: Prediction) -> None:
        """Keep the photo if its answer is in doubt. A failure must not cost that answer."""
        if answer.error or not (answer.unknown or answer.confidence < DOUBTFUL_BELOW):
            return
        try:
            _keep(self._path, image, result, self._patience)
            self._patience = PATIENCE
        except FewvitError as error:
            log.warning(f"A doubtful photo was not collected: {error}")
            self._patience = 0  # Or each of the next photos would wait as long.


def renewal(path: Path, embedder: Embedder, build: Build) -> Callable[[Writer], None]:
    """Embed the inbox for a new build. Return what stores the vectors of the photos still there."""
    with reading(path) as reader:
        photos = list(reader.inbox())
    vectors = {
        photo.id: to_blob(result.vector)
        for photo, result in zip(photos, embed_copies(path, embedder, photos), strict=True)
        if not result.error
    }

    def write(writer: Writer) -> None:
        still = writer.photos_among(vectors, "inbox")
        writer.delete_numbered("inbox", [photo.id for photo in still])
        renewed = (p._replace(embedding=vectors[p.id], extra=build.id.encode()) for p in still)
        writer.add_photos("inbox", renewed)

    return write


def embed_copies(path: Path, embedder: Embedder, photos: Sequence[Photo]) -> Iterator[Embedded]:
    """A photo that has been erased meanwhile gives an error."""
    copies = (copy or b"" for _, copy in kept_copies(path, photos))
    return embed(embedder, copies)


def _keep(path: Path, image: ImageLike, result: Embedded, patience: float) -> None:
    with reading(path, patience=patience) as reader:
        if not _wants(reader, result):
            return
        if not reader.checksummed:  # It is about to be migrated.
            audit_for_edit(reader)
    copy = copy_of(image, result.hash)
    small = result.thumbnail or thumbnail(open_image(copy, at_least=THUMBNAIL))
    result = replace(result, thumbnail=small, copy=lambda: copy)
    photo = photo_of(result, 0, None, "collected", Exposure())
    with _turn, write_lock(path, patience) as lock, lock.writing_inbox() as writer:
        if _wants(writer, result):
            writer.add_to_inbox(photo._replace(extra=result.build.encode()))
            for picture in pictures_of(result, writer.manifest.build.thumbnails):
                writer.add_picture(picture)


def _wants(reader: Reader, result: Embedded) -> bool:
    return reader.count("inbox") < INBOX_LIMIT and not reader.has_met(result.hash)
