"""Stream images through an embedder."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from operator import length_hint
from typing import TypeVar

import numpy as np

from fewvit.data.example import Example, ImageLike, path_of
from fewvit.data.images import UnreadableError, content_hash, thumbnail
from fewvit.errors import FewvitError, complain, listing, plural
from fewvit.runtime.cache import Cache, digest
from fewvit.runtime.embedder import Embedder
from fewvit.system.progress import counted
from fewvit.system.threads import batches_in_threads

Item = TypeVar("Item")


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


def embed(embedder: Embedder, images: Iterable[ImageLike], keep: bool = True) -> Iterator[Embedded]:
    """Yield each image's vector or error, in order. `keep` uses the cache and makes thumbnails."""
    return chain.from_iterable(embed_in_batches(embedder, images, keep))


def embed_in_batches(
    embedder: Embedder, images: Iterable[ImageLike], keep: bool
) -> Iterator[list[Embedded]]:
    """As `embed`, with the results that are ready together. It reads only a few images ahead."""
    cache = Cache("embeddings") if keep and embedder.spec.weights else None
    preprocess, embedder_key = embedder.spec.preprocess, embedder.spec.key

    def finish(result: Embedded, vector: np.ndarray) -> None:
        result.vector = vector
        if not np.isfinite(vector).all():
            result.error = "the model gives NaN for it"
        elif cache:
            cache.put(digest(embedder_key, result.hash), _pack(result))

    def start(image: ImageLike) -> tuple[Embedded, np.ndarray | None]:
        """Return the result, and its pixels if they must wait for a batch."""
        result = Embedded(path_of(image), build=embedder.build)
        try:
            result.hash = content_hash(image)
            if cache and (entry := cache.get(digest(embedder_key, result.hash))):
                result.vector, result.thumbnail = _unpack(entry)
                return result, None
            picture = preprocess.open(image)
        except UnreadableError as error:
            result.error = str(error)
            return result, None
        result.thumbnail = thumbnail(picture) if keep else b""
        pixels = preprocess.pixels(picture)
        if embedder.batch > 1:
            return result, pixels
        finish(result, embedder.run(pixels[None])[0])
        return result, None

    batches = batches_in_threads(start, counted("Embedding", images), live=not length_hint(images))
    if embedder.batch > 1:
        batches = _regrouped(batches, embedder.batch)
    for batch in batches:
        if waiting := [(result, pixels) for result, pixels in batch if pixels is not None]:
            vectors = embedder.run(np.stack([pixels for _, pixels in waiting]))
            for (result, _), vector in zip(waiting, vectors, strict=True):
                finish(result, vector)
        yield [result for result, _ in batch]


def embed_examples(embedder: Embedder, examples: Sequence[Example], strict: bool) -> list[Embedded]:
    """Embed labelled images, naming and leaving out those that cannot be read."""
    results = embed(embedder, [example.image for example in examples])
    return list(labelled(examples, results, strict))


def labelled(
    examples: Sequence[Example], results: Iterable[Embedded], strict: bool
) -> Iterator[Embedded]:
    errors = {}
    for number, result in enumerate(results):
        result.label, result.group = examples[number].label, examples[number].group
        if result.error is None:
            yield result
        else:
            errors[number] = result.error
    report_unreadable(examples, errors, strict)


def report_unreadable(examples: Sequence[Example], errors: dict[int, str], strict: bool) -> None:
    if not errors:
        return
    lines = [f"{path_of(examples[i].image) or f'image {i}'}: {why}" for i, why in errors.items()]
    named = "\n  " + listing(lines, 1000, "\n  ")
    if len(errors) == len(examples):
        raise FewvitError(f"None of the images can be read:{named}")
    kept = {example.label for i, example in enumerate(examples) if i not in errors}
    lost = sorted({examples[i].label for i in errors} - kept)
    classes = f", which leaves none for {listing(lost)}" if lost else ""
    complain(
        f"Cannot read:{named}\nSkipping {plural(len(errors), 'unreadable image')}{classes}.", strict
    )


def vectors_of(results: Sequence[Embedded]) -> np.ndarray:
    return np.stack([result.vector for result in results])


def _regrouped(batches: Iterable[list[Item]], size: int) -> Iterator[list[Item]]:
    items = chain.from_iterable(batches)
    while batch := list(islice(items, size)):
        yield batch


def _pack(result: Embedded) -> bytes:
    vector = result.vector.astype("<f4").tobytes()
    return len(vector).to_bytes(4, "big") + vector + result.thumbnail


def _unpack(entry: bytes) -> tuple[np.ndarray, bytes]:
    end = 4 + int.from_bytes(entry[:4], "big")
    return np.frombuffer(entry[4:end], "<f4"), entry[end:]
