"""Tuning from start to end: trials on part of the photos, a verdict, and a run on them all.

1. Up to five trials each train without some photos. A photo is held out with its group, or else
   with its most similar photo, since training on one would give the other away.
2. The tuned embedding joins the untuned one at the share with the lowest held-out Brier score, if
   that is a gain and accuracy does not fall.
3. A final run trains on all the photos. The index takes the mean of all the runs' weights, which is
   more accurate than any one of them.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fewvit.building.recipe import Recipe
from fewvit.building.trials import (
    best_of,
    draw_pile,
    draw_pool,
    embed_pool,
    held_out_by_trial,
    labels_to_learn,
    raised,
    scaled,
    try_mixes,
)
from fewvit.calibration.folds import Exposure, Trial
from fewvit.datasets.examples import Example
from fewvit.encoders.cache import digest
from fewvit.encoders.ensemble import Ensemble
from fewvit.errors import FewvitError, first_line, log, plural
from fewvit.heads.fitter import Fitter
from fewvit.heads.support import Support
from fewvit.images.decoding import short
from fewvit.networks.model import Model
from fewvit.outputs import TUNING, work_beside
from fewvit.store.manifest import Tuning
from fewvit.training.tuner import Runs, Tuner, Workspace, tuning_settings

# The most time that the untuned embeddings count for. A large backbone could take all of it.
EMBEDDING_SHARE = 0.2


class Untuned(NamedTuple):
    """The recogniser that a tuning has to beat."""

    base: Model  # It is copied, unless the recipe names another backbone to tune.
    ensemble: Ensemble
    fitter: Fitter
    exposure: Exposure
    names: Mapping[str, np.ndarray]  # Each label's vector, under `--names`.


class Tuned(NamedTuple):
    found: Tuning = Tuning(0, 0.0, None, None, 0)
    model: Model | None = None  # None if tuning is left out.
    weight: float = 0.0
    trials: Sequence[Trial] = ()


def tune(
    untuned: Untuned,
    examples: Sequence[Example],
    unlabelled: Sequence[Example],
    recipe: Recipe,
    out: Path,
    aliases: Mapping[str, str],
) -> Tuned:
    """Unfinished work is kept beside `out`. Weights that learn a file know its `aliases`' photo."""
    started, base, chosen = time.monotonic(), untuned.base, recipe.tune or {}
    settings, folder = tuning_settings(base, recipe.tune_backbone, chosen), work_beside(out, TUNING)
    assert settings.minutes
    pool = embed_pool(untuned.ensemble, draw_pool(examples, settings.minutes, settings.seed))
    if pool is None:
        return Tuned()
    pile, extra = draw_pile(untuned.ensemble, pool, unlabelled, settings.minutes)
    seconds, support = 60 * settings.minutes, pool.support
    started = max(started, time.monotonic() - EMBEDDING_SHARE * seconds)
    if untuned.names:
        support = replace(support, names=np.stack([untuned.names[name] for name in pool.labels]))
    if not (masks := held_out_by_trial(support, untuned.exposure)):
        return Tuned()

    besides = f" and {len(extra):,} unlabelled ones" if extra else ""
    log.info(f"Tuning on {plural(len(pool.examples), 'photo')}{besides}, on {base.device}.")
    hashes = [*support.hashes, *extra]
    tuner = Tuner(base, settings, chosen, [*pool.examples, *extra.values()], hashes, folder)
    width = support.vectors.shape[1]
    require_any_width(untuned.fitter, width + tuner.width)
    labels = [example.label for example in pool.examples]
    job = digest(base.fingerprint(), settings, hashes, labels, np.stack(masks).tolist())
    runs = Runs(tuner, Workspace(folder, job, time.monotonic() - started), seconds, len(masks))
    photos, columns = list(map(short, hashes)), slice(width, None)
    labels_without = partial(
        labels_to_learn, untuned.fitter, replace(support, pile=pile), pool.labels, extra
    )
    trials = [
        Trial(photos, np.pad(mask, (0, len(extra))), runs.trial(n, labels_without(mask)), columns)
        for n, mask in enumerate(masks)
    ]
    if not (mixes := try_mixes(untuned.fitter, support, Exposure(frozenset(photos), trials))):
        return Tuned()
    before, best = mixes[0].accuracy, best_of(mixes)
    if not best.weight:
        return Tuned(Tuning(0, 0.0, before, best.accuracy, best.photos))
    runs.final(labels_without(np.zeros(len(labels), bool)))
    mix, model = raised(best), tuner.into_model()
    photos = [short(aliases.get(content, content)) for content in hashes]
    model.trained_on = sorted(photos)
    trials = [replace(trial, photos=photos) for trial in scaled(trials, mix.weight)]
    found = Tuning(len(photos), mix.share, before, mix.accuracy, mix.photos)
    return Tuned(found, model, mix.weight, trials)


def require_any_width(fitter: Fitter, width: int) -> None:
    vectors = np.random.default_rng(0).standard_normal((20, width), np.float32)
    try:
        _, gallery = fitter.gallery(Support(vectors, np.arange(20) % 4, []))
        next(gallery.rankings(vectors[:1]))
    except (RuntimeError, ValueError) as error:
        raise FewvitError(
            f"--tune and a second backbone widen the embedding, and the head {fitter.spec.name} "
            f"cannot fit that ({first_line(error)}). Give --head whitened."
        ) from error
