"""From an index's rows to the support set that its head is fitted on."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from fewvit.calibration.backgrounds import are_given_away
from fewvit.calibration.bursts import with_bursts_grouped
from fewvit.heads.support import Support
from fewvit.store.reader import Reader
from fewvit.store.schema import ClassRow, Photo, from_blobs


def read_support(reader: Reader) -> tuple[Support, np.ndarray]:
    with_views = partial(reader.vectors, views=reader.manifest.build.extra_views)
    return support_of(reader.photos(), with_views, reader.answering_classes(), reader.thumbnail)


def support_of(
    photos: Iterable[Photo],
    vectors_of: Callable[[list[int]], np.ndarray],
    classes: Iterable[ClassRow] = (),
    thumbnail_of: Callable[[Photo], bytes | None] = lambda photo: None,
) -> tuple[Support, np.ndarray]:
    """Return the embeddings in order of content, and the id of each class by its number."""
    ordered, named = list(photos), [row for row in classes if row.name_vector]
    # One image may be in two classes. What else those hold decides which comes first.
    contents = Counter[int | None]()
    for photo in ordered:
        contents[photo.class_id] += zlib.crc32(photo.hash.encode())
    ordered.sort(key=lambda photo: (photo.hash, contents[photo.class_id]))
    owners = [photo.class_id for photo in ordered]
    alone = sorted((row for row in named if row.is_name_only), key=lambda row: row.label)
    ids = [*dict.fromkeys(owners), *(row.id for row in alone)]
    numbers = {class_id: number for number, class_id in enumerate(ids)}
    vectors, names = vectors_of([photo.id for photo in ordered]), None
    if blobs := {row.id: row.name_vector for row in named}:
        width = vectors.shape[2]  # A name says nothing of the embedding's later parts.
        names = from_blobs((blobs[each or 0].ljust(4 * width, b"\0") for each in ids), width)
    labels = np.array([numbers[class_id] for class_id in owners], dtype=np.int64)
    hashes, groups = [photo.hash for photo in ordered], [photo.group for photo in ordered]
    support = Support.of(
        vectors, labels, hashes, names=names, groups=groups if any(groups) else None
    )

    def thumbnail_at(row: int) -> bytes | None:
        return thumbnail_of(ordered[row])

    support = with_bursts_grouped(support, thumbnail_at)
    return replace(support, given_away=are_given_away(support, thumbnail_at)), np.array(ids)
