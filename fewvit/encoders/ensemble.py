"""An ensemble of encoders, and the one path that takes images through it."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, islice
from operator import call, length_hint

import numpy as np
import safetensors.numpy

from fewvit.arrays import unit
from fewvit.datasets.examples import Example
from fewvit.datasets.inputs import Report
from fewvit.datasets.vetting import unreadable
from fewvit.encoders.cache import EMBEDDINGS, Cache, digest
from fewvit.encoders.encoder import Encoder, by_graph
from fewvit.encoders.engine import Engine
from fewvit.encoders.inspector import PatchEngine, Patches
from fewvit.errors import FewvitError, listing
from fewvit.images.budget import room_for
from fewvit.images.decoding import (
    UnreadableError,
    content_hash,
    crop_hash,
    open_image,
    thumbnail,
    upright_size,
)
from fewvit.images.levels import Scale
from fewvit.images.resizing import Preprocess
from fewvit.images.sources import Crop, FileContent, ImageLike, box_of, caption_of, path_of
from fewvit.images.views import QUARTER_TURNS, quarter_turns_of, views_of
from fewvit.progress import counted
from fewvit.threads import batches_in_threads, cores, in_threads

DECODER_VERSION = 3  # Raise it when the same file would give other pixels.
THREADS_A_CORE = 1.25  # The spare ones decode, so that an engine never waits for an image.
FILES = (str, os.PathLike, FileContent)

Outputs = Sequence[np.ndarray]  # Of one engine: (an image and its views, width) for each encoder.


@dataclass(slots=True)
class Embedded:
    path: str | None
    hash: str = ""
    vectors: np.ndarray = None  # type: ignore[assignment]  # Its own and then its views'.
    thumbnail: bytes = b""
    error: str | None = None  # Why it has no vectors.
    label: str = ""
    group: str | None = None
    build: str = ""  # The ensemble's. A vector means nothing in another build's index.
    copy: Callable[[], bytes] | None = None  # Reads the copy that an index is to keep.
    caption: str | None = None  # Its path, or else the name of the open file that it came from.
    box: str = ""  # If it is a part of that file.
    file_hash: str | None = None  # Of the whole file.
    pixels: str = ""  # As its example has it.
    patches: Patches | None = None  # For an index that inspects.


@dataclass(frozen=True)
class Ensemble:
    """Its vector is its encoders', end to end."""

    encoders: Sequence[Encoder]
    engines: Mapping[str, Engine]  # One for each group of `by_graph`.
    build: str = ""  # The id of the index build whose vectors it makes, if any.
    views: int = 0  # Embedded beside each image, for enrolling it.
    any_angle: bool = False  # An image's vector is then the mean over it and its quarter turns.
    patch_engine: PatchEngine | None = None  # With one, each image gets its patches too.

    @property
    def passes(self) -> int:
        """How many pictures each image takes. Quarter turns come last, and count as views."""
        return 1 + max(self.views, QUARTER_TURNS * self.any_angle)

    def with_views(self, count: int) -> "Ensemble":
        return replace(self, views=count)

    def for_naming(self) -> "Ensemble":
        """It gives an image one vector, and nothing else."""
        return replace(self, views=0, patch_engine=None)

    def with_levels(self, levels: Scale) -> "Ensemble":
        """Its vectors belong to no build."""
        return replace(self, encoders=[e.with_levels(levels) for e in self.encoders], build="")

    def joined(self, outputs: Mapping[str, Outputs]) -> np.ndarray:
        parts = {
            encoder: vectors if encoder.weight is None else encoder.weight * unit(vectors)
            for name, group in by_graph(self.encoders).items()
            for encoder, vectors in zip(group, outputs[name], strict=True)
        }
        vectors = np.hstack([parts[encoder] for encoder in self.encoders])
        if self.any_angle:
            vectors[0] = np.mean([vectors[0], *vectors[-QUARTER_TURNS:]], axis=0)
        return vectors[: 1 + self.views]

    def embed(self, images: Iterable[ImageLike], keep: bool = True) -> Iterator[Embedded]:
        """Yield each image's vectors or error, in order.

        `keep` uses the cache and makes thumbnails. An image that is no file always gets its
        thumbnail, since no later moment could make one.
        """
        return chain.from_iterable(self.batches(images, keep))

    def batches(self, images: Iterable[ImageLike], keep: bool) -> Iterator[list[Embedded]]:
        """As `embed`, with the results that are ready together. It reads only a little ahead."""
        count = length_hint(images)
        stream = _Stream(self, keep, spread=0 < count < cores())
        source = counted("Embedding", images)
        batches = batches_in_threads(stream.start, source, not count, per_core=THREADS_A_CORE)
        if sizes := [engine.batch for engine in self.engines.values() if engine.batch > 1]:
            started, size = chain.from_iterable(batches), max(1, min(sizes) // self.passes)
            batches = iter(lambda: list(islice(started, size)), [])
        return map(stream.finish, batches)


@dataclass
class _Started:
    result: Embedded
    outputs: dict[str, Outputs]  # By engine, as is the next.
    waiting: dict[str, np.ndarray]  # Pixels that wait for a batch.


class _Stream:
    """With too few images to fill the cores, it is to `spread` each one's work over them."""

    def __init__(self, ensemble: Ensemble, keep: bool, spread: bool) -> None:
        self._ensemble, self._keep, self._map = ensemble, keep, in_threads if spread else map
        self._preprocess = {encoder.name: encoder.preprocess for encoder in ensemble.encoders}
        views = [ensemble.views, "any angle"] if ensemble.any_angle else ensemble.views
        self._keys = {
            name: digest(engine.key, self._preprocess[name], DECODER_VERSION, views)
            for name, engine in ensemble.engines.items()
            if keep and engine.key
        }
        self._cache = Cache(EMBEDDINGS) if keep else None

    def start(self, image: ImageLike) -> _Started:
        """Do all that can be done for one image alone."""
        started = _Started(hash_of(image), {}, {})
        started.result.build = self._ensemble.build
        if not started.result.error:
            steps = [self._embed, *[self._take_patches] * bool(self._ensemble.patch_engine)]
            list(self._map(call, [partial(step, image, started) for step in steps]))
        return started

    def _embed(self, image: ImageLike, started: _Started) -> None:
        result, engines = started.result, self._ensemble.engines
        started.outputs = dict(self._recalled(result))
        missing = [name for name in engines if name not in started.outputs]
        pixels_for = cache(partial(self._pixels, image, result))
        try:
            pixels = {name: pixels_for(self._preprocess[name]) for name in missing}
        except UnreadableError as error:
            result.error, pixels = str(error), {}
        started.waiting = {
            name: pixels.pop(name) for name in list(pixels) if engines[name].batch > 1
        }
        passes = [(name, view) for view in range(self._ensemble.passes) for name in pixels]
        done = list(self._map(lambda job: engines[job[0]].run(pixels[job[0]][[job[1]]]), passes))
        for number, name in enumerate(pixels):
            by_encoder = zip(*done[number :: len(pixels)], strict=True)
            self._note(started, name, list(map(np.concatenate, by_encoder)))

    def _take_patches(self, image: ImageLike, started: _Started) -> None:
        ensemble, engine, result = self._ensemble, self._ensemble.patch_engine, started.result
        assert engine
        levels = ensemble.encoders[0].preprocess.levels
        turned = ensemble.any_angle and bool(ensemble.views)
        key = digest(engine.runner.key, levels, DECODER_VERSION, turned, result.hash)
        if self._cache and (entry := self._cache.get(key)):
            result.patches = Patches.from_bytes(entry)
            return
        try:
            size = image.box.size if isinstance(image, Crop) else upright_size(image)
            with room_for(image, least := engine.least_side(size)):
                pixels = engine.pixels(open_image(image, least, levels), size)
        except UnreadableError as error:
            result.error = str(error)
            return
        result.patches = engine.patches(pixels, size, turned)
        if self._cache:
            self._cache.put(key, result.patches.to_bytes())

    def finish(self, batch: list[_Started]) -> list[Embedded]:
        for name, engine in self._ensemble.engines.items():
            if waiting := [each for each in batch if name in each.waiting]:
                outputs = engine.run(np.concatenate([each.waiting[name] for each in waiting]))
                parts = (np.split(vectors, len(waiting)) for vectors in outputs)
                for each, *own in zip(waiting, *parts, strict=True):
                    self._note(each, name, own)
        for each in batch:
            if not each.result.error:
                each.result.vectors = self._ensemble.joined(each.outputs)
        return [each.result for each in batch]

    def _pixels(self, image: ImageLike, result: Embedded, preprocess: Preprocess) -> np.ndarray:
        with room_for(image, preprocess.least_side):
            picture = preprocess.open(image)
            if not result.thumbnail and (self._keep or not isinstance(image, FILES)):
                result.thumbnail = thumbnail(picture)
            views = views_of(picture, self._ensemble.views, at_least=2 * max(preprocess.size))
            plain, *others = map(preprocess.pixels, (picture, *views))
            turns = quarter_turns_of(plain) if self._ensemble.any_angle else []
            return np.stack([plain, *others, *turns])

    def _recalled(self, result: Embedded) -> Iterator[tuple[str, Outputs]]:
        for name, key in self._keys.items():
            if self._cache and (entry := self._cache.get(digest(key, result.hash))):
                arrays = safetensors.numpy.load(entry)
                result.thumbnail = arrays.pop("thumbnail").tobytes()
                yield name, [arrays[number] for number in sorted(arrays)]

    def _note(self, started: _Started, name: str, outputs: Outputs) -> None:
        result, started.outputs[name] = started.result, outputs
        if not all(np.isfinite(vectors).all() for vectors in outputs):
            result.error = "the model gives NaN for it"
        elif self._cache and name in self._keys:
            arrays = {str(number): vectors for number, vectors in enumerate(outputs)}
            arrays["thumbnail"] = np.frombuffer(result.thumbnail, np.uint8)
            self._cache.put(digest(self._keys[name], result.hash), safetensors.numpy.save(arrays))


def hash_of(image: ImageLike) -> Embedded:
    """Return an image's hash or error, and no vector."""
    result = Embedded(path_of(image), caption=caption_of(image), box=box_of(image))
    try:
        result.hash = result.file_hash = content_hash(image.file if result.box else image)
        result.hash = crop_hash(result.hash, image.box) if result.box else result.hash
    except UnreadableError as error:
        result.error = str(error)
    return result


def labelled(
    examples: Sequence[Example], results: Iterable[Embedded], report: Report | None = None
) -> Iterator[Embedded]:
    """Give the results their labels. Any that have no vectors stop it, or else go to `report`."""
    problems = []
    for number, (example, result) in enumerate(zip(examples, results, strict=True)):
        result.label, result.group = example.label, example.group
        result.pixels = example.pixels
        if result.error is None:
            yield result
        else:
            problems.append(unreadable(example.image, number, result.error))
    if report:
        report(problems)
    elif problems:
        raise FewvitError("Cannot read:\n  " + listing(problems, 20, "\n  "))


def all_readable(results: Sequence[Embedded]) -> Sequence[Embedded]:
    for result in results:
        if result.error:
            raise FewvitError(f"Cannot read {result.caption or 'an image'}: {result.error}")
    return results


def vectors_of(results: Sequence[Embedded]) -> np.ndarray:
    if not results:
        raise FewvitError("There are no images to embed.")
    return np.stack([result.vectors[0] for result in results])
