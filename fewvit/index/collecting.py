"""Keeping unknown and doubtful photos in the inbox, for someone to label later."""

import threading
from dataclasses import replace
from pathlib import Path

from fewvit.answers import Prediction
from fewvit.calibration.exposure import Exposure
from fewvit.data.example import ImageLike
from fewvit.data.images import THUMBNAIL, open_image, thumbnail
from fewvit.errors import FewvitError, log
from fewvit.index.audit import audit_for_edit
from fewvit.index.copies import copy_of
from fewvit.index.photos import photo_of, pictures_of
from fewvit.index.storage.connection import reading, write_lock
from fewvit.index.storage.reader import Reader
from fewvit.runtime.embedding import Embedded

INBOX_LIMIT = 1000  # Photos. A full inbox takes no more.
DOUBTFUL_BELOW = 0.7  # Confidence.
PATIENCE = 1.0  # Seconds to wait for another writer.

_turn = threading.Lock()  # Threads queue here more fairly than at SQLite's lock.


def offer(path: Path, image: ImageLike, result: Embedded, answer: Prediction) -> None:
    """Keep the photo if its answer is in doubt. The answer matters more, so this never fails."""
    if answer.error or not (answer.unknown or answer.confidence < DOUBTFUL_BELOW):
        return
    try:
        _keep(path, image, result)
    except FewvitError as error:
        log.warning(f"A doubtful photo was not collected: {error}")


def _keep(path: Path, image: ImageLike, result: Embedded) -> None:
    with reading(path, patience=PATIENCE) as reader:
        if not _wants(reader, result):
            return
        if not reader.checksummed:  # It is about to be migrated.
            audit_for_edit(reader)
    copy = copy_of(image, result.hash)
    small = result.thumbnail or thumbnail(open_image(copy, at_least=THUMBNAIL))
    result = replace(result, thumbnail=small, copy=lambda: copy)
    photo = photo_of(result, 0, None, "collected", Exposure())
    with _turn, write_lock(path, PATIENCE) as lock, lock.writing_inbox() as writer:
        if _wants(writer, result):
            writer.add_to_inbox(photo._replace(extra=result.build.encode()))
            for picture in pictures_of(result, writer.manifest.build.thumbnails):
                writer.add_picture(picture)


def _wants(reader: Reader, result: Embedded) -> bool:
    return reader.count("inbox") < INBOX_LIMIT and not reader.has_met(result.hash)
