"""The photos that a tuning learns from and holds out, and how much of it those let in."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest

import numpy as np

from fewvit.arrays import log_softmax, unit
from fewvit.calibration.bursts import with_bursts_grouped
from fewvit.calibration.calibration import fit_temperature
from fewvit.calibration.folds import FEWEST_MATES, Exposure, Trial, deal_folds
from fewvit.calibration.holdout import Run, estimate_on_enrolled, hold_out
from fewvit.calibration.sifting import sifted
from fewvit.datasets.examples import Example
from fewvit.encoders.ensemble import Ensemble
from fewvit.heads.fitter import Fitter
from fewvit.heads.pile import surest
from fewvit.heads.support import Pile, Support
from fewvit_episodes.sampler import group_keys, positions

PHOTOS_A_MINUTE = 120
FEWEST_PHOTOS = 60
FEWEST_A_CLASS = 5  # If there is room for no more, some classes are left out instead.
ENOUGH_HELD_OUT = 100
SUREST_SHARE = 0.7  # Of the unlabelled photos that are taken for each class.
# The tuned embedding's spread between photos, as a share of the untuned one's. Over 1 would serve
# the tuned classes a little better, and those that are added later far worse.
SHARES = (0.15, 0.25, 0.5, 0.75)
# The final weights learn from more photos than a trial's, and do best with so much more.
RAISE = 0.25
# Of the error. Shuffled labels gain less. It is low because trials understate the final weights.
LEAST_GAIN = 0.01


@dataclass(frozen=True)
class Pool:
    examples: list[Example]
    support: Support  # As the untuned model sees them.
    labels: list[str]  # Of its classes.


def draw_pool(examples: Sequence[Example], minutes: float, seed: int) -> list[Example]:
    """Take as many photos as the time allows, evenly from the classes and their groups."""
    most = max(FEWEST_PHOTOS, round(PHOTOS_A_MINUTE * minutes))
    if len(examples) <= most:
        return list(examples)
    shuffled = [examples[i] for i in np.random.default_rng(seed).permutation(len(examples))]
    classes = [
        _by_turns([shuffled[i] for i in places])
        for places in positions(example.label for example in shuffled).values()
    ]
    firsts = (photos[:FEWEST_A_CLASS] for photos in classes)
    others = _in_turn([photos[FEWEST_A_CLASS:] for photos in classes])
    return [*chain.from_iterable(firsts), *others][:most]


def embed_pool(ensemble: Ensemble, examples: Sequence[Example]) -> Pool | None:
    """Leave out copies, and what cannot be read. Return None without two classes."""
    results = ensemble.embed([example.image for example in examples])
    distinct = {r.hash: (e, r) for e, r in zip(examples, results, strict=True) if not r.error}
    if len({example.label for example, _ in distinct.values()}) < 2:
        return None
    hashes = sorted(distinct)
    kept, embedded = zip(*map(distinct.__getitem__, hashes), strict=True)
    labels, classes = np.unique([example.label for example in kept], return_inverse=True)
    vectors = np.stack([image.vectors for image in embedded])
    support = Support.of(vectors, classes, hashes, groups=[example.group for example in kept])
    support = with_bursts_grouped(support, lambda row: embedded[row].thumbnail)
    return Pool(list(kept), support, labels.tolist())


def draw_pile(
    ensemble: Ensemble, pool: Pool, unlabelled: Sequence[Example], minutes: float
) -> tuple[Pile | None, dict[str, Example]]:
    """Return the usable part of a pile, and by hash as many of those as there is time to learn."""
    results = ensemble.for_naming().embed([example.image for example in unlabelled])
    pairs = zip(unlabelled, results, strict=True)
    found = {result.hash: (example, result) for example, result in pairs if not result.error}
    vectors = np.array([result.vectors[0] for _, result in found.values()])
    if not (pile := sifted(pool.support, [*found], vectors)):
        return None, {}
    room = max(round(PHOTOS_A_MINUTE * minutes) - len(pool.examples), len(pool.examples) // 4)
    return pile, {content: found[content][0] for content in pile.hashes[:room]}


def labels_to_learn(
    fitter: Fitter, support: Support, names: Sequence[str], extra: Iterable[str], hidden: np.ndarray
) -> list[str | None]:
    """Return a label or None for each photo, and then for each `extra` one of the pile.

    The pile is named without the `hidden` photos, or it would pass their labels on.
    """
    own = [None if out else names[n] for n, out in zip(support.classes, hidden, strict=True)]
    with support.without(np.flatnonzero(hidden).tolist()) as rest:
        taught = fitter.labels_for_pile(rest)
    guessed = {}
    if taught:
        pile, probabilities = taught
        rows = np.flatnonzero(surest(probabilities, SUREST_SHARE))
        guessed = {pile.hashes[row]: names[probabilities[row].argmax()] for row in rows}
    return [*own, *map(guessed.get, extra)]


def held_out_by_trial(support: Support, exposure: Exposure) -> list[np.ndarray]:
    """Return a mask for each trial. Weights that know a photo's twin know the photo too."""
    count = len(support.classes)
    groups = list(support.groups or [None] * count)
    for first, second in _closest_pairs(support, groups):
        groups[first] = groups[second] = f"pair with {support.hashes[first]}"
    paired = replace(support, groups=groups)
    folds = deal_folds(paired, count, ENOUGH_HELD_OUT, exposure.unseen(paired))
    return [np.isin(np.arange(count), fold.hidden) for fold in folds]


def _closest_pairs(support: Support, groups: Sequence[str | None]) -> Iterator[np.ndarray]:
    """Pair up the photos that have no group, in each class that can spare two at a time."""
    for number in range(support.classes.max() + 1):
        rows = np.array([row for row in support.rows_of(number) if groups[row] is None], int)
        if len(rows) < 2 + FEWEST_MATES:
            continue
        directions = unit(support.vectors[rows])
        cosines = directions @ directions.T
        np.fill_diagonal(cosines, -np.inf)
        for _ in range(len(rows) // 2):
            pair = list(np.unravel_index(cosines.argmax(), cosines.shape))
            cosines[pair] = cosines[:, pair] = -np.inf
            yield rows[pair]


def _by_turns(photos: list[Example]) -> list[Example]:
    keys = group_keys(len(photos), [photo.group for photo in photos])
    return _in_turn([[photos[i] for i in places] for places in positions(keys).values()])


def _in_turn(lists: list[list[Example]]) -> list[Example]:
    return [example for turn in zip_longest(*lists) for example in turn if example is not None]


@dataclass(frozen=True)
class Mix:
    share: float
    weight: float  # The length of the tuned embedding.
    accuracy: float  # To expect on later photos.
    error: float  # The Brier score, which shows gains too small to change an answer.
    photos: int  # How many were held out.


def try_mixes(fitter: Fitter, support: Support, exposure: Exposure) -> list[Mix]:
    """Judge no tuning and then each share, if the trials allow. Their vectors have length 1."""
    spread = np.mean([_spread(trial.tuned) for trial in exposure.trials])
    even = _spread(support.vectors) / max(float(spread), 1e-6)
    wide, mixes = widened(support, exposure.trials[0].tuned.shape[1]), []
    for share in (0.0, *SHARES):
        weighed = replace(exposure, trials=scaled(exposure.trials, share * even))
        held_out = hold_out(fitter, wide, weighed)
        estimate = estimate_on_enrolled(held_out, np.bincount(support.classes))
        if estimate is None:
            return []
        error = float(np.mean([_brier_score(run) for run in held_out.runs]))
        mixes.append(Mix(share, share * even, estimate.accuracy, error, estimate.images))
    return mixes


def best_of(mixes: Sequence[Mix]) -> Mix:
    """The first is untuned, and wins unless another is as accurate and has less error."""
    untuned, *others = mixes
    enough = (1 - LEAST_GAIN) * untuned.error
    better = [mix for mix in others if mix.accuracy >= untuned.accuracy and mix.error < enough]
    return min(better, key=lambda mix: mix.error, default=untuned)


def raised(mix: Mix) -> Mix:
    """Return the mix for the final weights, given the trials' best. Its figures stay theirs."""
    share = mix.share + RAISE
    return replace(mix, share=share, weight=mix.weight * share / mix.share)


def scaled(trials: Sequence[Trial], weight: float) -> list[Trial]:
    return [replace(trial, tuned=np.float32(weight) * trial.tuned) for trial in trials]


def widened(support: Support, width: int) -> Support:
    """Add zeros where the tuned embedding will stand."""

    def pad(vectors: np.ndarray) -> np.ndarray:
        return np.concatenate([vectors, np.zeros((*vectors.shape[:-1], width), "f4")], axis=-1)

    views = None if support.views is None else pad(support.views)
    return replace(support, vectors=pad(support.vectors), views=views)


def _spread(vectors: np.ndarray) -> float:
    return float(vectors.var(0).sum() ** 0.5)


def _brier_score(run: Run) -> float:
    outcomes = [held.outcome for held in run.values()]
    temperature, errors = fit_temperature(outcomes), []
    for outcome in outcomes:
        gaps = np.append(np.exp(log_softmax(outcome.logits / temperature)), 0)
        gaps[outcome.rank] -= 1
        errors.append(np.square(gaps).sum())
    return float(np.mean(errors))
