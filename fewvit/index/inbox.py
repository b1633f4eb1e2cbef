"""The collected photos: grouping them, and enrolling or discarding them.

A photo's row names the build that embedded it. One from another build is embedded again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fewvit.errors import MissingError, StaleError, listing, plural
from fewvit.index import edits
from fewvit.index.changes import Change, make
from fewvit.index.draft import Draft
from fewvit.index.live import Job, LiveIndex
from fewvit.index.originals import kept_copies
from fewvit.index.storage.connection import reading, write_lock
from fewvit.index.storage.manifest import Build
from fewvit.index.storage.reader import Reader
from fewvit.index.storage.records import Photo, from_blobs, to_blob
from fewvit.runtime.embedding import Embedded, all_readable, embed


def groups(index: LiveIndex) -> list[dict[str, Any]]:
    from fewvit.index.review import Group, groups_of

    with reading(index.path) as reader:
        photos, manifest = sorted(reader.inbox(), key=lambda photo: photo.hash), reader.manifest
    found = [Group([row], None, None) for row in range(len(photos))]
    if photos and manifest.fit:  # With no class, there is no metric to group them by.
        pile = _embedded(index, manifest.build, photos, views=0)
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
    return edits.add(index.path, label, _embedded(index, build, photos, build.extra_views))


def discard(path: Path, ids: Sequence[int]) -> int:
    def plan(reader: Reader) -> Change:
        draft = Draft(reader)
        draft.take_from_inbox(photos := _find(reader, ids))
        return draft.change(f"discard {plural(len(photos), 'photo')} from the inbox")

    return len(make(path, plan).old.inbox)


def renew(index: LiveIndex) -> None:
    """Store the vectors of the current build, so that `groups` need not compute them each time."""
    with reading(index.path) as reader:
        build = reader.manifest.build
        stale = [photo for photo in reader.inbox() if photo.extra != build.id.encode()]
    if not stale:
        return
    vectors = {image.hash: to_blob(image.vector) for image in _embedded(index, build, stale, 0)}
    with write_lock(index.path) as lock, lock.writing_inbox() as writer:
        still = writer.photos_among([photo.id for photo in stale], "inbox")
        writer.delete_numbered("inbox", [photo.id for photo in still])
        renewed = (p._replace(embedding=vectors[p.hash], extra=build.id.encode()) for p in still)
        writer.add_photos("inbox", renewed)


def _find(reader: Reader, ids: Sequence[int]) -> list[Photo]:
    photos = {photo.id: photo for photo in reader.inbox()}
    if missing := [each for each in ids if each not in photos]:
        raise MissingError(
            f"The inbox has no photo {listing(missing, 5)}. Someone may have labelled or discarded "
            "it. Nothing was changed."
        )
    return [photos[each] for each in dict.fromkeys(ids)]


def _embedded(
    index: LiveIndex, build: Build, photos: Sequence[Photo], views: int
) -> list[Embedded]:
    fresh: dict[Photo, Embedded] = {}
    if stale := [photo for photo in photos if views or photo.extra != build.id.encode()]:
        embedder = index.embedder(build, len(stale)).with_views(views)
        results = all_readable(list(embed(embedder, _copies(index.path, stale))))
        fresh = dict(zip(stale, results, strict=True))

    def stored(photo: Photo) -> Embedded:
        (vector,) = from_blobs([photo.embedding], build.dimensions)
        return Embedded(None, vector=vector, build=build.id)

    return [replace(fresh.get(p) or stored(p), hash=p.hash, caption=p.path) for p in photos]


def _copies(path: Path, photos: Sequence[Photo]) -> Iterator[bytes]:
    for photo, copy in kept_copies(path, photos):
        if copy is None:
            raise StaleError(f"Photo {photo.id} left the inbox meanwhile. Try again.")
        yield copy
