"""Embedding photos for an index, with the copies that it is to keep."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from fewvit.answering.live import LiveIndex
from fewvit.datasets.examples import Example, Scene
from fewvit.encoders.ensemble import Embedded, Ensemble, all_readable
from fewvit.errors import FewvitError
from fewvit.files import explaining_writes
from fewvit.gallery.levelling import make_room
from fewvit.gallery.photos import NewScene
from fewvit.images.copying import copy_of, full_size_copy_of
from fewvit.images.decoding import UnreadableError
from fewvit.images.sources import ImageLike
from fewvit.store.schema import Role
from fewvit.threads import in_threads


class Copier:
    """It holds copies in a nameless file until they are stored, since they may be gigabytes."""

    def __init__(self, spool: IO[bytes] | None, index: Path) -> None:
        self._spool, self._index = spool, index

    def attach(
        self, images: Sequence[ImageLike], results: Iterable[Embedded]
    ) -> Iterator[Embedded]:
        """Give each image's result its `copy`, if copies are kept."""
        return self.hold(with_copies(images, results)) if self._spool else iter(results)

    def scenes(self, scenes: Sequence[Scene], role: Role | None = None) -> Iterator[NewScene]:
        """Give each its `copy` too, if copies are kept."""
        if not self._spool:
            return (NewScene.of(scene, role) for scene in scenes)
        return self.hold_scenes(scenes_with_copies(scenes, role))

    def hold_scenes(self, copied: Iterable[tuple[NewScene, bytes]]) -> Iterator[NewScene]:
        for scene, copy in copied:
            yield scene._replace(image=next(self.hold([(scene.image, copy)])))

    def hold(self, copied: Iterable[tuple[Embedded, bytes]]) -> Iterator[Embedded]:
        spool = self._spool
        assert spool
        for result, copy in copied:
            with explaining_writes(self._index):
                result.copy = partial(_read, spool, spool.seek(0, os.SEEK_END), spool.write(copy))
                spool.flush()
            yield result


@contextmanager
def copying(index: Path, keep_photos: bool) -> Iterator[Copier]:
    """The copies can be read until the block ends."""
    if not keep_photos:
        yield Copier(None, index)
        return
    with explaining_writes(index):
        spool = tempfile.TemporaryFile(dir=index.parent)  # noqa: SIM115
    try:
        yield Copier(spool, index)
    finally:
        with suppress(OSError):  # On a full disk, closing tries the failed write again.
            spool.close()


def with_copies(
    images: Sequence[ImageLike], results: Iterable[Embedded]
) -> Iterator[tuple[Embedded, bytes]]:
    return in_threads(_with_copy, zip(images, results, strict=True))


def _with_copy(pair: tuple[ImageLike, Embedded]) -> tuple[Embedded, bytes]:
    image, result = pair
    try:
        return result, b"" if result.error else copy_for(image, result)
    except UnreadableError as error:
        result.error = str(error)
        return result, b""


def copy_for(image: ImageLike, result: Embedded) -> bytes:
    """A smaller copy of an inspected photo would have other patches."""
    return (full_size_copy_of if result.patches else copy_of)(image, result.hash)


def scenes_with_copies(
    scenes: Iterable[Scene], role: Role | None = None
) -> Iterator[tuple[NewScene, bytes]]:
    for scene in scenes:
        new = NewScene.of(scene, role)
        try:
            yield new, full_size_copy_of(scene.file, new.image.hash)
        except UnreadableError as error:
            raise FewvitError(f"Cannot read {new.image.caption or 'a scene'}: {error}") from None


def _read(spool: IO[bytes], start: int, length: int) -> bytes:
    spool.seek(start)
    return spool.read(length)


@contextmanager
def intake(
    index: LiveIndex, role: Role, keep_photos: bool = False
) -> Iterator[Callable[[Sequence[Example]], Iterator[Embedded]]]:
    """Yield what embeds photos for an index to keep. Store the results before the block ends."""

    def take_in(examples: Sequence[Example]) -> Iterator[Embedded]:
        if images := [example.image for example in examples]:  # Or no model need be loaded.
            make_room(index, images if role == "enrolled" else ())
            yield from copier.attach(images, ensemble_of(index, role).embed(images))

    with copying(index.path, index.manifest().build.keep_photos or keep_photos) as copier:
        yield take_in


def embed_copies(index: LiveIndex, copies: Iterable[bytes], role: Role) -> Sequence[Embedded]:
    return all_readable(list(ensemble_of(index, role).embed(copies)))


def ensemble_of(index: LiveIndex, role: Role) -> Ensemble:
    build = index.manifest().build
    return suited(index.ensemble(build).with_views(build.extra_views), role)


def suited(ensemble: Ensemble, role: Role) -> Ensemble:
    """Only a photo that is enrolled, or that an undo may enrol, needs its views."""
    if role in ("enrolled", "dropped"):
        return ensemble
    return ensemble.with_views(0) if role in ("calibration", "inbox") else ensemble.for_naming()
