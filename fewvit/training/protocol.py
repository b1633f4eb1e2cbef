"""The photos of a comparison, and the episodes that all of its entries meet."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from statistics import median

import numpy as np
import torch
from torch import Tensor

from fewvit.datasets.examples import Example, shared_labels
from fewvit.datasets.formats.matching import group_across_data
from fewvit.datasets.paths import absolute
from fewvit.datasets.problems import Cause, Problem, problems_of
from fewvit.datasets.vetting import name_of
from fewvit.encoders.cache import digest
from fewvit.encoders.encoder import MAIN
from fewvit.encoders.ensemble import vectors_of
from fewvit.encoders.text import embed_names
from fewvit.errors import FewvitError, listing, plural
from fewvit.images.decoding import short
from fewvit.images.levels import Extent, widened
from fewvit.images.sources import Crop, caption_of
from fewvit.networks.model import Model
from fewvit.networks.pairing import text_tower_of
from fewvit.options import Span, coerce
from fewvit.training.augment import turned_labels
from fewvit.training.episodes import draw_episodes
from fewvit_episodes import Draw, EpisodeSampler, SamplingError
from fewvit_episodes.sampler import too_small

USUAL_WAYS = USUAL_QUERIES = 5
NO_SHOTS = Span(0, 0)
IN_BOTH = Cause(
    "image", "of --test whose content, group or scene is in DATA too", "Keep each on one side"
)

Shots = int | str | Sequence[int | str]


@dataclass
class Pool:
    """Readable images. Which those are does not depend on any model.

    In an episode, number `i + k * images` is image i under k quarter turns.
    """

    examples: list[Example]
    extents: list[Extent]  # Of the deep images here and in any other pool of the comparison.
    is_query: list[bool] | None = None  # Under `--test`, where each image keeps to one side.
    turns: int = 1
    # Rivals often embed alike, and follow each other.
    _last: tuple[object, Tensor] | None = field(default=None, init=False)
    _names: dict[object, dict[str, np.ndarray]] = field(default_factory=dict, init=False)

    @property
    def hashes(self) -> list[str]:
        return [example.hash for example in self.examples]

    @property
    def labels(self) -> list[str]:
        return [example.label for example in self.examples]

    @property
    def groups(self) -> list[str | None]:
        return [example.group for example in self.examples]

    @property
    def identity(self) -> str:
        return digest(self.labels, self.groups, self.hashes, *filter(None, [self.is_query]))

    def without(self, labels: Sequence[str]) -> "Pool":
        left_out = set(labels)
        rows = [row for row, label in enumerate(self.labels) if label not in left_out]
        is_query = self.is_query and [self.is_query[row] for row in rows]
        return replace(self, examples=[self.examples[row] for row in rows], is_query=is_query)

    def embedded_by(self, model: Model) -> Tensor:
        """The result may serve the next caller too, so it must not be changed."""
        if self.turns > 1:
            model.settings.require_square()
        levels = widened(model.levels, self.extents)
        ensemble = model.ensemble(turns=self.turns).with_levels(levels)
        key = ensemble.engines[MAIN].key, levels
        if self._last is None or self._last[0] != key:
            results = list(ensemble.embed([example.image for example in self.examples]))
            for example, result in zip(self.examples, results, strict=True):
                if result.error:
                    name = caption_of(example.image) or "an image"
                    raise FewvitError(
                        f"Cannot evaluate {model.spec.name} on {name}: {result.error}."
                    )
            self._last = key, torch.cat(torch.from_numpy(vectors_of(results)).chunk(self.turns, 1))
        return self._last[1]

    def names_by(self, model: Model) -> dict[str, np.ndarray]:
        try:
            tower = text_tower_of(model)
        except FewvitError as error:
            raise FewvitError(f"{error} --shots 0 goes by names too.") from None
        if (key := (tower, model.encoder().revision)) not in self._names:
            labels = sorted(set(self.labels))
            self._names[key] = dict(zip(labels, embed_names(*key, labels), strict=True))
        return self._names[key]

    def overlap(self, subject: str, labels: Sequence[str], hashes: Sequence[str]) -> Iterator[str]:
        """Say which of these classes and images something else has seen, given its short hashes."""
        if classes := shared_labels(self.labels, labels):
            yield (
                f"{subject} {plural(len(classes), 'class')} of these, so they are not new: "
                f"{listing(classes, 5)}."
            )
        if images := set(map(short, self.hashes)).intersection(hashes):
            yield f"{subject} {plural(len(images), 'image')} of these, which inflates the figures."


def two_sided(
    support: list[Example], test: list[Example], extents: list[Extent]
) -> tuple[Pool, list[Problem]]:
    """Return a pool whose queries are the `test` images, apart from those that the support has."""

    def marks(example: Example) -> set[object]:
        scene = absolute(example.image.file) if isinstance(example.image, Crop) else None
        return set(filter(None, [example.hash, example.pixels, scene, group_across_data(example)]))

    taken = set().union(*map(marks, support))
    queries = [example for example in test if not marks(example) & taken]
    shared = (name_of(each.image, n) for n, each in enumerate(test) if marks(each) & taken)
    is_query = [False] * len(support) + [True] * len(queries)
    return Pool(support + queries, extents, is_query), problems_of(IN_BOTH, shared)


@dataclass(frozen=True)
class Protocol:
    """With the pool, it decides the episodes."""

    ways: Span
    shots: list[Span]
    queries: int
    episodes: int
    seeds: range
    imbalance: float | None

    def draws(self, pool: Pool, shots: Span, seed: int) -> list[Draw]:
        try:
            sampler = EpisodeSampler(
                turned_labels(pool.labels, pool.turns),
                self.ways,
                shots,
                self.queries,
                groups=pool.groups * pool.turns,
                seed=seed,
                imbalance=self.imbalance,
                is_query=pool.is_query and pool.is_query * pool.turns,
            )
            return draw_episodes(sampler, self.episodes, seed)
        except SamplingError as error:
            raise FewvitError(
                f"Cannot evaluate: {error}. Lower --ways, --shots or --queries."
            ) from None


def parse_shots(shots: Shots) -> list[Span]:
    """Read such as 5, "1-5", "0,1,5" or [0, 1, 5], into rising order."""
    words = shots if isinstance(shots, list | tuple | range) and shots else str(shots).split(",")
    return sorted({NO_SHOTS if str(k).strip() == "0" else coerce("shots", k, Span) for k in words})


def fitted_to(
    pool: Pool, ways: int | str | None, shots: int, queries: int | None
) -> tuple[Span, int, list[Problem]]:
    """Fit the ways and queries that were not given to the data, and name the small classes."""
    if pool.is_query is None:
        spare = median(Counter(pool.labels).values()) - shots
    else:
        spare = median(Counter(compress(pool.labels, pool.is_query)).values() or [0])
    queries = queries or max(1, min(USUAL_QUERIES, int(spare)))
    small = too_small(pool.labels, shots, queries, pool.groups, pool.is_query)
    need = f"{shots + queries} images"
    if pool.is_query is not None:
        need = f"{plural(shots, 'image')} in DATA, or {queries} in --test"
    cause = Cause("class", f"with fewer than {need}", "Add photos, or lower --shots and --queries")
    if ways is None:
        ways = max(2, min(USUAL_WAYS, len(set(pool.labels)) - len(small)))
    return coerce("ways", ways, Span), queries, problems_of(cause, small)
