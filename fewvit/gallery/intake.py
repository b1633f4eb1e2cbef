"""Embedding photos for an index to keep, with the copies that it keeps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from fewvit.answering.live import LiveIndex
from fewvit.datasets.examples import Example
from fewvit.encoders.embedding import Embedded, embed
from fewvit.gallery.copies import copying

TakeIn = Callable[[Sequence[Example]], Iterator[Embedded]]


@contextmanager
def intake(
    index: LiveIndex, images: int, enrolling: bool, keep_photos: bool = False
) -> Iterator[TakeIn]:
    """Store the results before the block ends. Only photos to enrol get extra views."""
    build = index.manifest().build

    def take_in(examples: Sequence[Example]) -> Iterator[Embedded]:
        if examples:  # Or the model need not be loaded.
            embedder = index.embedder(build, images).with_views(build.extra_views * enrolling)
            listed = [example.image for example in examples]
            yield from copier.attach(listed, embed(embedder, listed))

    with copying(index.path, build.keep_photos or keep_photos) as copier:
        yield take_in
