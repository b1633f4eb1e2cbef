"""Divide the images between training and validation, and choose the sampler."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fewvit.datasets.examples import Example
from fewvit.datasets.problems import Cause, Problem, problems_of
from fewvit.errors import FewvitError, listing, log
from fewvit.options import Span
from fewvit.settings import Settings
from fewvit.training.augment import TURNS, turned_labels
from fewvit.training.episodes import shuffled
from fewvit_episodes import BatchSampler, Draw, EpisodeSampler, PairSampler, SamplingError
from fewvit_episodes.sampler import too_small
from fewvit_episodes.splits import hold_out_images, hold_out_labels


@dataclass
class Plan:
    """`train` and `held_out` are example numbers. `settings` are fitted to the data."""

    settings: Settings
    train: np.ndarray
    held_out: np.ndarray
    sampler: EpisodeSampler | BatchSampler
    pool: np.ndarray  # The number of each image that the sampler knows, turned ones included.
    problems: Sequence[Problem] = ()  # Of the classes that are left out.

    def draw(self, episode: int) -> Draw:
        try:
            draw = self.sampler[episode]
        except SamplingError as error:
            raise FewvitError(f"Cannot sample: {error}. Lower --ways or --shots.") from None
        draw = shuffled(draw, np.random.default_rng([self.settings.seed, 6, episode]))
        return draw._replace(support=self.pool[draw.support], query=self.pool[draw.query])


def make_plan(
    examples: Sequence[Example],
    train: list[int],
    val: list[int],
    settings: Settings,
    chosen: Collection[str],
) -> Plan:
    """Plan a run. Settings that the user has not `chosen` shrink to fit the data."""
    if len({examples[i].label for i in train}) < 2:
        raise FewvitError("Training would learn nothing from one class. Give it at least two.")
    idle = {"batch"} if settings.sampling == "episodes" else {"ways", "shots", "queries"}
    if ignored := sorted(idle.intersection(chosen)):
        log.warning(f"Ignoring {listing(ignored)}: this run has sampling={settings.sampling}.")
    problems: list[Problem] = []
    if settings.sampling == "episodes":
        train, settings, problems = _drop_small_classes(examples, train, settings, chosen)
    if not val and settings.val_share:
        train, val, settings = _split(examples, train, settings, chosen)
    labels, groups = _columns(examples, train)
    pool = np.array(train)
    if (settings.turns or settings.join) and settings.sampling != "episodes":
        raise FewvitError("Options turns and join make up classes, so they need sampling=episodes.")
    if settings.turns or settings.test_turns:
        settings.require_square()
    if settings.turns:
        turns = 2 * TURNS if settings.mirror else TURNS
        labels, groups = turned_labels(labels, turns), groups * turns
        pool = np.concatenate([pool + k * len(examples) for k in range(turns)])
    sampler: EpisodeSampler | BatchSampler
    try:
        if settings.sampling == "episodes":
            if "ways" not in chosen:
                small = too_small(labels, settings.shots.high, settings.queries, groups)
                most = max(2, len(set(labels)) - len(small))
                settings = replace(settings, ways=Span(*(min(n, most) for n in settings.ways)))
            if settings.ways.high < 2:
                raise FewvitError("A 1-way episode would teach nothing. Raise --ways to 2 or more.")
            shape = settings.ways, settings.shots, settings.queries
            sampler = EpisodeSampler(labels, *shape, groups=groups, seed=settings.seed)
        else:
            kind = PairSampler if settings.sampling == "pairs" else BatchSampler
            sampler = kind(labels, settings.batch, seed=settings.seed)
    except SamplingError as error:
        raise FewvitError(
            f"Cannot train: {error}. Add images, or lower --ways, --shots or --queries."
        ) from None
    return Plan(settings, np.array(train), np.array(val, dtype=int), sampler, pool, problems)


def _columns(examples: Sequence[Example], rows: list[int]) -> tuple[list[str], list[str | None]]:
    return [examples[i].label for i in rows], [examples[i].group for i in rows]


def _drop_small_classes(
    examples: Sequence[Example],
    rows: list[int],
    settings: Settings,
    chosen: Collection[str],
) -> tuple[list[int], Settings, list[Problem]]:
    labels, groups = _columns(examples, rows)
    small = too_small(labels, settings.shots.high, settings.queries, groups)
    if "queries" not in chosen and len(small) * 2 > len(set(labels)):
        settings = replace(settings, queries=1)
        small = too_small(labels, settings.shots.high, 1, groups)
    need = f"{settings.shots.high} support and {settings.queries} query images"
    need += " from separate groups" if any(groups) else ""
    if len(set(labels)) - len(small) < 2:
        raise FewvitError(
            f"Training needs two classes that can give {need}. Too small: {listing(small, 50)}. "
            "Add photos or lower --shots and --queries; `index build` needs no training."
        )
    cause = Cause(
        "class", f"too small to give {need}", "Add photos, or lower --shots and --queries"
    )
    left_out = set(small)
    return (
        [i for i in rows if examples[i].label not in left_out],
        settings,
        problems_of(cause, small),
    )


def _split(
    examples: Sequence[Example], rows: list[int], settings: Settings, chosen: Collection[str]
) -> tuple[list[int], list[int], Settings]:
    labels, groups = _columns(examples, rows)
    classes = len(set(labels))
    count = round(classes * settings.val_share)
    if settings.split == "classes":
        needed = settings.ways.high if "ways" in chosen and not settings.turns else 2
        count = min(max(count, 2), classes - needed)
        if count < 2:
            log.warning(f"{classes} classes leave none to hold out: validating on held-out images.")
            settings = replace(settings, split="images")
    if settings.split == "images":
        held = hold_out_images(labels, settings.val_share, settings.seed, groups)
    else:
        held = hold_out_labels(labels, min(max(count, 1), classes - 2), settings.seed)
    numbers = np.array(rows)
    if settings.sampling == "episodes":
        kept, kept_groups = _columns(examples, numbers[~held].tolist())
        small = set(too_small(kept, settings.shots.high, settings.queries, kept_groups))
        held &= [label not in small for label in labels]  # A class with no image to spare.
    if not held.any():
        log.warning("There are too few images to hold any out: training without validation.")
    return numbers[~held].tolist(), numbers[held].tolist(), settings
