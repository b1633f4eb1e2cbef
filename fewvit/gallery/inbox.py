"""The inbox: collecting unknown and doubtful photos, and grouping, enrolling or discarding them."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fewvit.answering.live import Job, LiveIndex
from fewvit.encoders.ensemble import Embedded, all_readable
from fewvit.errors import FewvitError, MissingError, listing, log, plural
from fewvit.gallery import edits
from fewvit.gallery.changes import Change, Draft, make
from fewvit.gallery.copies import copy_of, kept_copies
from fewvit.gallery.photos import photo_of, store_image
from fewvit.images.decoding import THUMBNAIL, open_image, thumbnail
from fewvit.images.sources import ImageLike
from fewvit.results import Prediction
from fewvit.store.connection import reading, write_lock
from fewvit.store.manifest import Build
from fewvit.store.reader import Reader
from fewvit.store.schema import Photo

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


def _keep(path: Path, image: ImageLike, result: Embedded, patience: float) -> None:
    with reading(path, patience=patience) as reader:
        if not _wants(reader, result):
            return
    copy = copy_of(image, result.hash)
    small = result.thumbnail or thumbnail(open_image(copy, at_least=THUMBNAIL))
    result = replace(result, thumbnail=small, copy=lambda: copy)
    with _turn, write_lock(path, patience) as lock, lock.writing_inbox() as writer:
        if result.build != writer.manifest.build.id:  # A rebuild came first.
            result.vectors = result.vectors[:0]
        if _wants(writer, result):
            photo = photo_of(result, writer.next_id("photos"), None, "collected", "inbox")
            writer.add_photo(photo)
            store_image(writer, photo, result)


def _wants(reader: Reader, result: Embedded) -> bool:
    """Not if it is enrolled, in the inbox, or left that in a remembered edit."""
    discarded = [p for p in reader.photos_with(result.hash, "dropped") if p.origin == "collected"]
    is_known = reader.photos_with(result.hash) or reader.photos_with(result.hash, "inbox")
    return reader.count("inbox") < INBOX_LIMIT and not (is_known or discarded)


def groups(index: LiveIndex) -> list[dict[str, Any]]:
    from fewvit.gallery.review import Group, groups_of

    with reading(index.path) as reader:
        photos, manifest = sorted(reader.photos("inbox"), key=lambda p: p.hash), reader.manifest
        stored = [photo for photo in photos if reader.has_vectors(photo)]
        vectors = dict(zip(stored, reader.vectors([photo.id for photo in stored]), strict=True))
    found = [Group([row], None, None) for row in range(len(photos))]
    if photos and manifest.fit:  # With no class, there is no metric to group them by.
        late = [photo for photo in photos if photo not in vectors]  # They came during a rebuild.
        for photo, image in zip(late, _embed_copies(index, manifest.build, late, 0), strict=True):
            vectors[photo] = image.vectors
        pile = [Embedded(None, p.hash, vectors[p], build=manifest.build.id) for p in photos]
        found = Job(index, len(pile)).ask(lambda snapshot: groups_of(snapshot, pile))
    return [
        {
            "ids": [photos[row].id for row in group.rows],
            "paths": [photos[row].path for row in group.rows],
            "suggestion": group.suggestion,
            "confidence": group.confidence,
        }
        for group in found
    ]


def accept(index: LiveIndex, label: str, ids: Sequence[int]) -> int:
    with reading(index.path) as reader:
        photos, build = _find(reader, ids), reader.manifest.build
    images = list(_embed_copies(index, build, photos, build.extra_views))
    return edits.add(index.path, label, images)


def discard(path: Path, ids: Sequence[int]) -> int:
    def plan(reader: Reader) -> Change:
        draft = Draft(reader)
        draft.drop(photos := _find(reader, ids))
        return draft.change(f"discard {plural(len(photos), 'photo')} from the inbox")

    return len(make(path, plan).old.photos)


def _find(reader: Reader, ids: Sequence[int]) -> list[Photo]:
    photos = {photo.id: photo for photo in reader.photos("inbox")}
    if missing := [each for each in ids if each not in photos]:
        raise MissingError(
            f"The inbox has no photo {listing(missing, 5)}. Someone may have labelled or discarded "
            "it. Nothing was changed."
        )
    return [photos[each] for each in dict.fromkeys(ids)]


def _embed_copies(
    index: LiveIndex, build: Build, photos: Sequence[Photo], views: int
) -> Iterator[Embedded]:
    copies = (copy or b"" for _, copy in kept_copies(index.path, photos))
    results = all_readable(list(index.ensemble(build).with_views(views).embed(copies)))
    for photo, result in zip(photos, results, strict=True):
        yield replace(result, hash=photo.hash, file_hash=photo.file_hash, caption=photo.path)
