"""Stream images through an embedder."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from operator import length_hint
from typing import TypeVar

import numpy as np

from fewvit.datasets.examples import Example, report_conflicts, report_unreadable
from fewvit.encoders.cache import Cache, digest
from fewvit.encoders.ensemble import Embedder
from fewvit.errors import FewvitError
from fewvit.images.decoding import UnreadableError, content_hash, open_image, thumbnail
from fewvit.images.sources import FileContent, ImageLike, box_of, caption_of, path_of
from fewvit.images.views import views_of
from fewvit.progress import counted
from fewvit.threads import batches_in_threads, in_threads

Item = TypeVar("Item")
FILES = (str, os.PathLike, FileContent)


@dataclass(slots=True)
class Embedded:
    path: str | None
    hash: str = ""
    vector: np.ndarray = None  # type: ignore[assignment]  # Set unless `error` is.
    thumbnail: bytes = b""
    error: str | None = None
    label: str = ""
    group: str | None = None
    build: str = ""  # The embedder's. A vector means nothing in another build's index.
    views: np.ndarray | None = None  # (extra views, width), if the embedder makes any.
    copy: Callable[[], bytes] | None = None  # Reads the copy that an index is to keep.
    caption: str | None = None  # Its path, or else the name of the open file that it came from.
    box: str = ""  # If it is a part of that file.


def embed(embedder: Embedder, images: Iterable[ImageLike], keep: bool = True) -> Iterator[Embedded]:
    """Yield each image's vector or error, in order. `keep` uses the cache and makes thumbnails.

    An image that is no file always gets its thumbnail, since no later moment could make one.
    """
    return chain.from_iterable(embed_in_batches(embedder, images, keep))


def embed_in_batches(
    embedder: Embedder, images: Iterable[ImageLike], keep: bool
) -> Iterator[list[Embedded]]:
    """As `embed`, with the results that are ready together. It reads only a few images ahead."""
    cache = Cache("embeddings") if keep and embedder.spec.weights else None
    preprocess, embedder_key = embedder.spec.preprocess, embedder.spec.key
    views = embedder.spec.extra_views

    def fill(result: Embedded, vectors: np.ndarray) -> None:
        """Take the image's own vector and then its views', in any shape."""
        vectors = vectors.reshape(1 + views, -1)
        result.vector, result.views = vectors[0], vectors[1:] if views else None

    def finish(result: Embedded, vectors: np.ndarray) -> None:
        fill(result, vectors)
        if not np.isfinite(vectors).all():
            result.error = "the model gives NaN for it"
        elif cache:
            cache.put(digest(embedder_key, result.hash), _pack(vectors, result.thumbnail))

    def run_singly(content: str, pixels: np.ndarray) -> np.ndarray:
        shortcut = embedder.shortcut
        if cache and shortcut and (entry := cache.get(digest(shortcut.key, content))):
            rest = np.concatenate([shortcut.run(each[None]) for each in pixels])
            return np.hstack([_unpack(entry)[0].reshape(len(pixels), -1), rest])
        return np.concatenate([embedder.run(each[None]) for each in pixels])

    def start(image: ImageLike) -> tuple[Embedded, np.ndarray | None]:
        """Return the result, and its pixels if they must wait for a batch."""
        result = _unembedded(image)
        result.build = embedder.build
        try:
            result.hash = content_hash(image)
            if cache and (entry := cache.get(digest(embedder_key, result.hash))):
                vectors, result.thumbnail = _unpack(entry)
                fill(result, vectors)
                return result, None
            picture = preprocess.open(image)
        except UnreadableError as error:
            result.error = str(error)
            return result, None
        result.thumbnail = thumbnail(picture) if keep or not isinstance(image, FILES) else b""
        pictures = [picture, *views_of(picture, views, at_least=2 * max(preprocess.size))]
        pixels = np.stack([preprocess.pixels(each) for each in pictures])
        if embedder.batch > 1:
            return result, pixels
        finish(result, run_singly(result.hash, pixels))
        return result, None

    batches = batches_in_threads(start, counted("Embedding", images), live=not length_hint(images))
    if embedder.batch > 1:
        batches = _regrouped(batches, max(1, embedder.batch // (1 + views)))
    for batch in batches:
        if waiting := [(result, pixels) for result, pixels in batch if pixels is not None]:
            vectors = embedder.run(np.concatenate([pixels for _, pixels in waiting]))
            for (result, _), own in zip(waiting, np.split(vectors, len(waiting)), strict=True):
                finish(result, own)
        yield [result for result, _ in batch]


def hashed(images: Sequence[ImageLike], decode: bool = False) -> Iterator[Embedded]:
    return in_threads(partial(hash_of, decode=decode), counted("Reading", images))


def hash_of(image: ImageLike, decode: bool = False) -> Embedded:
    """Return an image's hash or error, and no vector. `decode` finds damaged files too."""
    result = _unembedded(image)
    try:
        if decode:
            open_image(image, at_least=32)
        result.hash = content_hash(image)
    except UnreadableError as error:
        result.error = str(error)
    return result


def _unembedded(image: ImageLike) -> Embedded:
    return Embedded(path_of(image), caption=caption_of(image), box=box_of(image))


def embed_examples(embedder: Embedder, examples: Sequence[Example], strict: bool) -> list[Embedded]:
    """Embed labelled images, naming and leaving out those that cannot be read."""
    results = embed(embedder, [example.image for example in examples])
    return list(labelled(examples, results, strict))


def labelled(
    examples: Sequence[Example], results: Iterable[Embedded], strict: bool
) -> Iterator[Embedded]:
    errors, hashes = {}, {}
    for number, result in enumerate(results):
        result.label, result.group = examples[number].label, examples[number].group
        if result.error is None:
            hashes[number] = result.hash
            yield result
        else:
            errors[number] = result.error
    report_unreadable(examples, errors, strict)
    report_conflicts(examples, hashes, strict)


def all_readable(results: Sequence[Embedded]) -> Sequence[Embedded]:
    for result in results:
        if result.error:
            raise FewvitError(f"Cannot read {result.path or 'an image'}: {result.error}")
    return results


def vectors_of(results: Sequence[Embedded]) -> np.ndarray:
    if not results:
        raise FewvitError("There are no images to embed.")
    return np.stack([result.vector for result in results])


def _regrouped(batches: Iterable[list[Item]], size: int) -> Iterator[list[Item]]:
    items = chain.from_iterable(batches)
    while batch := list(islice(items, size)):
        yield batch


def _pack(vectors: np.ndarray, picture: bytes) -> bytes:
    values = vectors.astype("<f4").tobytes()
    return len(values).to_bytes(4, "big") + values + picture


def _unpack(entry: bytes) -> tuple[np.ndarray, bytes]:
    end = 4 + int.from_bytes(entry[:4], "big")
    return np.frombuffer(entry[4:end], "<f4"), entry[end:]
