"""Tuning from start to end: trials on part of the photos, a verdict, and a run on them all."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fewvit.building.mixing import Mix, best_of, raised, scaled, try_mixes, widened
from fewvit.building.pool import Pool, draw_pool, embed_pool, held_out_by_trial
from fewvit.calibration.folds import Exposure, Trial
from fewvit.datasets.examples import Example
from fewvit.encoders.cache import digest
from fewvit.encoders.ensemble import Embedder
from fewvit.errors import FewvitError, first_line, log, plural
from fewvit.heads.fitter import Fitter
from fewvit.heads.support import Support
from fewvit.images.decoding import short
from fewvit.networks.branch import Branch
from fewvit.networks.model import Model, device_of, fingerprint
from fewvit.settings import Settings
from fewvit.training.tuner import Runs, TuneOptions, Tuner
from fewvit.training.workspace import Workspace

# The most time that the untuned embeddings count for. A large backbone could take all of it.
EMBEDDING_SHARE = 0.2


@dataclass(frozen=True)
class Untuned:
    """The recogniser that a tuning has to beat."""

    model: Model
    embedder: Embedder
    fitter: Fitter
    names: Mapping[str, np.ndarray]  # Each label's vector, under `--names`.


@dataclass(frozen=True)
class Tuned:
    before: Mix | None = None  # None if no photo could be held out.
    after: Mix | None = None
    branch: Branch | None = None  # None if tuning is left out.
    trained_on: Sequence[str] = ()  # Short hashes.
    trials: Sequence[Trial] = ()


def tune(
    untuned: Untuned, examples: Sequence[Example], options: TuneOptions, folder: Path
) -> Tuned:
    """Unfinished work is kept in `folder`."""
    started, model = time.monotonic(), untuned.model
    settings = options.settings_for(model.settings, is_trained=bool(model.trained_on))
    assert settings.minutes
    pool = embed_pool(untuned.embedder, draw_pool(examples, settings.minutes, settings.seed))
    if pool is None:
        return Tuned()
    seconds = 60 * settings.minutes
    started = max(started, time.monotonic() - EMBEDDING_SHARE * seconds)
    support, earlier = pool.support, Exposure(frozenset(model.trained_on))
    if untuned.names:
        support = replace(support, names=np.stack([untuned.names[name] for name in pool.labels]))
    if not (masks := held_out_by_trial(support, earlier)):
        return Tuned()

    log.info(f"Tuning on {plural(len(pool.examples), 'photo')}, on {device_of(model)}.")
    tuner = Tuner(model, settings, options.chosen, pool, folder)
    _require_any_width(untuned.fitter, widened(support, tuner.width))
    work = Workspace(folder, _job(model, settings, pool, masks), time.monotonic() - started)
    runs = Runs(tuner, work, seconds, len(masks))
    photos = [short(content) for content in support.hashes]
    trials = [Trial(photos, mask, runs.trial(number, ~mask)) for number, mask in enumerate(masks)]
    if not (mixes := try_mixes(untuned.fitter, support, Exposure(frozenset(photos), trials))):
        return Tuned()
    if not (best := best_of(mixes)).weight:
        return Tuned(mixes[0], best)
    runs.final(np.ones(len(photos), bool))
    mix = raised(best)
    return Tuned(mixes[0], mix, tuner.into_branch(mix.weight), photos, scaled(trials, mix.weight))


def _job(model: Model, settings: Settings, pool: Pool, masks: list[np.ndarray]) -> str:
    """Hash all that decides what the runs learn."""
    photos = pool.support.hashes, [example.label for example in pool.examples]
    return digest(fingerprint(model), settings.to_json(), photos, [m.tolist() for m in masks])


def _require_any_width(fitter: Fitter, wide: Support) -> None:
    try:
        gallery = fitter.gallery(wide, np.arange(wide.classes.max() + 1))
        next(gallery.rankings(wide.vectors[:1]))
    except (RuntimeError, ValueError) as error:
        raise FewvitError(
            f"--tune widens the embedding, and the head {fitter.spec.name} cannot fit that "
            f"({first_line(error)}). Give --head whitened."
        ) from error
