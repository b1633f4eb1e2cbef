"""The collected photos: grouping them, and enrolling or discarding them.

A photo's row names the build that embedded it. One from an older build is embedded again.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fewvit.answering.live import Job, LiveIndex
from fewvit.encoders.embedding import Embedded, all_readable
from fewvit.errors import MissingError, listing, plural
from fewvit.gallery import edits
from fewvit.gallery.changes import Change, make
from fewvit.gallery.collecting import embed_copies
from fewvit.gallery.draft import Draft
from fewvit.store.connection import reading
from fewvit.store.manifest import Build
from fewvit.store.reader import Reader
from fewvit.store.schema import Photo, from_blobs


def groups(index: LiveIndex) -> list[dict[str, Any]]:
    from fewvit.gallery.review import Group, groups_of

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
        results = all_readable(list(embed_copies(index.path, embedder, stale)))
        fresh = dict(zip(stale, results, strict=True))

    def stored(photo: Photo) -> Embedded:
        (vector,) = from_blobs([photo.embedding], build.dimensions)
        return Embedded(None, vector=vector, build=build.id)

    return [replace(fresh.get(p) or stored(p), hash=p.hash, caption=p.path) for p in photos]
