"""The inbox: collecting unknown and doubtful photos, and grouping, enrolling or discarding them."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fewvit.answering.inspecting import patch_distances, worst_of
from fewvit.answering.live import Job, LiveIndex
from fewvit.answering.nearest import distances
from fewvit.calibration.limits import WORST
from fewvit.encoders.ensemble import Embedded
from fewvit.encoders.inspector import Patches, directions_of
from fewvit.errors import FewvitError, MissingError, listing, log, plural
from fewvit.gallery import edits
from fewvit.gallery.changes import Change, make
from fewvit.gallery.copies import copy_for, embed_copies
from fewvit.gallery.draft import Draft
from fewvit.gallery.levelling import make_room
from fewvit.gallery.originals import kept_copies
from fewvit.gallery.photos import photo_of, store_image
from fewvit.images.budget import room_for
from fewvit.images.decoding import THUMBNAIL, open_image, thumbnail
from fewvit.images.likeness import is_same_frame, sketch
from fewvit.images.sources import ImageLike
from fewvit.results import Prediction
from fewvit.store.connection import reading, write_lock
from fewvit.store.reader import Reader
from fewvit.store.schema import Photo, Role

INBOX_LIMIT = 1000  # Photos. A full inbox takes no more.
DOUBTFUL_BELOW = 0.7  # Confidence, where no error rate was promised.
COMPARED = 8  # The collected photos that are closest to a new one.
SAME_PATCH = 0.15  # A cosine distance.
PATIENCE = 1.0  # Seconds to wait for another writer.

_turn = threading.Lock()  # Threads queue here more fairly than at SQLite's lock.


class Collector:
    """Threads may share it."""

    def __init__(self, path: Path) -> None:
        self._path, self._patience = path, PATIENCE

    def offer(self, image: ImageLike, result: Embedded, answer: Prediction) -> None:
        """Keep the photo if its answer is in doubt. A failure must not cost that answer."""
        is_doubtful = answer.unknown or answer.confidence < DOUBTFUL_BELOW
        if answer.error or not (is_doubtful if answer.sure is None else not answer.sure):
            return
        if result.patches and answer.heat:
            result = replace(result, patches=result.patches.only(worst_of(answer.heat.grid)))
        try:
            self._keep(image, result)
            self._patience = PATIENCE
        except FewvitError as error:
            log.warning(f"A doubtful photo was not collected: {error}")
            self._patience = 0  # Or each of the next photos would wait as long.

    def _keep(self, image: ImageLike, result: Embedded) -> None:
        with reading(self._path, patience=self._patience) as reader:
            if _is_settled(reader, result):
                return
            levels = reader.manifest.build.levels
        copy = copy_for(image, result)
        with room_for(copy, THUMBNAIL):
            small = result.thumbnail or thumbnail(open_image(copy, THUMBNAIL, levels))
        result = replace(result, thumbnail=small, copy=lambda: copy)
        with _turn, write_lock(self._path, self._patience) as lock, lock.writing_inbox() as writer:
            if result.build != writer.manifest.build.id:  # A rebuild came first.
                result.vectors, result.patches = result.vectors[:0], None
            if twin := _twin_of(writer, result):
                writer.delete_photos([twin])
                writer.add_photo(twin._replace(seen=twin.seen + 1))
            elif writer.count("inbox") < INBOX_LIMIT and not _is_settled(writer, result):
                photo = photo_of(result, writer.next_id("photos"), None, "collected", role="inbox")
                writer.add_photo(photo)
                store_image(writer, photo, result)


def _is_settled(reader: Reader, result: Embedded) -> bool:
    """Whether it is enrolled, or left the inbox in a remembered edit."""
    discarded = [p for p in reader.photos_with(result.hash, "dropped") if p.origin == "collected"]
    return bool(reader.photos_with(result.hash) or discarded)


def _twin_of(reader: Reader, result: Embedded) -> Photo | None:
    """Find the collected photo that shows the same frame."""
    if same := reader.photos_with(result.hash, "inbox"):
        return same[0]
    photos = list(filter(reader.has_vectors, reader.photos("inbox")))
    if not (photos and len(result.vectors)):
        return None
    gaps = distances(reader.vectors([photo.id for photo in photos])[:, 0], result.vectors[0])
    own = sketch(result.thumbnail)
    for photo in (photos[row] for row in gaps.argsort()[:COMPARED]):
        picture = reader.thumbnail(photo) or reader.copy(photo)
        is_alike = picture and is_same_frame(own, sketch(picture))
        if is_alike and not _has_another_fault(result.patches, reader.patches(photo)):
            return photo
    return None


def _has_another_fault(new: Patches | None, kept: Patches | None) -> bool:
    """A fault may be too small to show in a sketch."""
    if not (new and kept):
        return False
    return bool(patch_distances(new.codes[:WORST], directions_of(kept.codes)).max() > SAME_PATCH)


def groups(index: LiveIndex) -> list[dict[str, Any]]:
    from fewvit.gallery.review import Group, groups_of

    with reading(index.path) as reader:
        photos, manifest = sorted(reader.photos("inbox"), key=lambda p: p.hash), reader.manifest
        stored = [photo for photo in photos if reader.has_vectors(photo)]
        vectors = reader.vectors([photo.id for photo in stored])
        images = {
            p: Embedded(None, p.hash, own, build=manifest.build.id, patches=reader.patches(p))
            for p, own in zip(stored, vectors, strict=True)
        }
    found = [Group([row], None, None) for row in range(len(photos))]
    if photos and manifest.fit:  # With no class, there is no metric to group them by.
        late = [photo for photo in photos if photo not in images]  # They came during a rebuild.
        images |= zip(late, _embed_copies(index, late, "inbox"), strict=True)
        pile = [images[photo] for photo in photos]
        found = Job(index, len(pile)).ask(lambda snapshot: groups_of(snapshot, pile))
    return [
        {
            "ids": [photos[row].id for row in group.rows],
            "paths": [photos[row].path for row in group.rows],
            "seen": [photos[row].seen for row in group.rows],
            "suggestion": group.suggestion,
            "confidence": group.confidence,
        }
        for group in found
    ]


def accept(index: LiveIndex, label: str, ids: Sequence[int]) -> int:
    with reading(index.path) as reader:
        photos = _find(reader, ids)
    make_room(index, (copy for _, copy in kept_copies(index.path, photos) if copy))
    images = [replace(image, label=label) for image in _embed_copies(index, photos, "enrolled")]
    return edits.add(index.path, images)


def learn_from(index: LiveIndex) -> int:
    """Add the collected photos to the unlabelled ones. They stay in the inbox too."""
    with reading(index.path) as reader:
        photos = list(reader.photos("inbox"))
    return edits.add_unlabelled(index.path, list(_embed_copies(index, photos, "unlabelled")))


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


def _embed_copies(index: LiveIndex, photos: Sequence[Photo], role: Role) -> Iterator[Embedded]:
    copies = (copy or b"" for _, copy in kept_copies(index.path, photos))
    for photo, result in zip(photos, embed_copies(index, copies, role), strict=True):
        yield replace(result, hash=photo.hash, file_hash=photo.file_hash, caption=photo.path)
