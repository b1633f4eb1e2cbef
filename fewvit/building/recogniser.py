"""Getting a model ready to fill an index: its head, its graph, and any tuning."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fewvit import ranks as processes
from fewvit.building.recipe import Choices
from fewvit.calibration.folds import Trial
from fewvit.datasets.examples import Example
from fewvit.encoders.engine import graph_runner
from fewvit.encoders.ensemble import Embedder, EmbedderSpec, Shortcut
from fewvit.encoders.precision import PRECISIONS, Compiled
from fewvit.errors import FewvitError, log, suggest
from fewvit.files import PathLike
from fewvit.gallery.naming import embed_names, find_text_tower
from fewvit.heads.fitter import Fitter
from fewvit.networks.model import (
    Model,
    branch_alone,
    device_of,
    embedder_of,
    preprocess_of,
    with_branch,
)
from fewvit.networks.pairing import doubts_about, embedding_shape, pair
from fewvit.networks.tracing import compiler_for
from fewvit.store.manifest import Tuning
from fewvit.training import workspace
from fewvit.training.tuner import TuneOptions

ALONE = processes.Ranks()


@dataclass
class Prepared:
    model: Model
    fitter: Fitter
    compiled: Compiled
    embedder: Embedder
    text_tower: str | None
    names: dict[str, np.ndarray]  # Each label's vector, if there is a text tower.
    tune_backbone: str | None
    tuning: Tuning | None = None
    trials: Sequence[Trial] = ()


class Parts(NamedTuple):
    model: Model
    fitter: Fitter
    text_tower: str | None
    compiled: Compiled | None = None  # If the model has a graph already.


def prepare(
    examples: Sequence[Example],
    model: Model | PathLike | None,
    choices: Choices,
    precision: str,
    device: str,
    ranks: processes.Ranks = ALONE,
) -> Prepared:
    """Load the model and the head, and choose how to embed."""
    return equip(load_parts(model, choices, device), examples, choices, precision, ranks)


def load_parts(model: Model | PathLike | None, choices: Choices, device: str) -> Parts:
    model, fitter = pair(model, choices.head, choices.options, device, choices.may_idle)
    for doubt in doubts_about(model, fitter):
        log.warning(doubt)
    return Parts(model, fitter, find_text_tower(model) if choices.names else None)


def equip(
    parts: Parts,
    examples: Sequence[Example],
    choices: Choices,
    precision: str,
    ranks: processes.Ranks = ALONE,
    descriptions: Mapping[str, str] | None = None,
) -> Prepared:
    """`descriptions` gives the words that stand for each label."""
    if precision not in PRECISIONS:
        raise FewvitError(f"Unknown precision {precision!r}. {suggest(precision, PRECISIONS)}")
    model, fitter, tower, compiled = parts
    names = {}
    if tower and examples and ranks.leads:
        labels = sorted({example.label for example in examples})
        words = [descriptions[label] for label in labels] if descriptions else labels
        vectors = embed_names(tower, words, embedding_shape(model).width)
        names = dict(zip(labels, vectors, strict=True))
    compiled = compiled or _compile(model, examples, precision, ranks)
    embedder = _embedder(model, compiled).with_views(choices.extra_views)
    return Prepared(model, fitter, compiled, embedder, tower, names, choices.tune_backbone)


def tuned(
    prepared: Prepared,
    examples: Sequence[Example],
    options: TuneOptions,
    precision: str,
    out: Path,
    ranks: processes.Ranks,
) -> Prepared:
    """Tune in the leading process, and compile again if that helped."""
    from fewvit.building.tuning import Untuned, tune

    untuned = Untuned(prepared.model, prepared.embedder, prepared.fitter, prepared.names)
    folder = workspace.folder_beside(out)
    result = ranks.gather(tune(untuned, examples, options, folder) if ranks.leads else None)[0]
    assert result
    found = Tuning(0, 0.0, None, None, 0)
    if (before := result.before) and (after := result.after):
        photos = len(result.trained_on)
        found = Tuning(photos, after.share, before.accuracy, after.accuracy, after.photos)
    if result.branch is None:
        return replace(prepared, tuning=found)
    model = with_branch(prepared.model, result.branch, result.trained_on)
    compiled, shortcut = prepared.compiled, None
    timed = compiled.precision != "int8"
    if result.branch.shared or not compiled.graph:
        compiled = _compile(model, examples, precision, ranks, timed)
    elif (rest := _compile(branch_alone(result.branch), examples, precision, ranks, timed)).graph:
        # The untuned graph stays as it is, so its vectors need not be computed again.
        compiled = compiled.followed_by(rest)
        if compiled.graph:
            shortcut = Shortcut(prepared.embedder.spec.key, graph_runner(rest.graph))
    else:
        compiled = rest  # No graph: the whole model runs in torch.
    embedder = replace(_embedder(model, compiled), shortcut=shortcut)
    embedder = embedder.with_views(prepared.embedder.spec.extra_views)
    added = (0, result.branch.backbone.width)
    names = {label: np.pad(vector, added) for label, vector in prepared.names.items()}
    return replace(
        prepared,
        model=model,
        compiled=compiled,
        embedder=embedder,
        names=names,
        tuning=found,
        trials=result.trials,
    )


def _compile(
    model: Model,
    examples: Sequence[Example],
    precision: str,
    ranks: processes.Ranks,
    timed: bool = True,
) -> Compiled:
    images = [example.image for example in examples]
    mine = compiler_for(model).choose(precision, images, timed) if ranks.leads else None
    compiled = ranks.gather(mine)[0]
    assert compiled
    return compiled


def _embedder(model: Model, compiled: Compiled) -> Embedder:
    if compiled.graph and device_of(model).type == "cpu":
        return Embedder(graph_runner(compiled.graph), graph_spec(model, compiled))
    return embedder_of(model)


def graph_spec(model: Model, compiled: Compiled) -> EmbedderSpec:
    return EmbedderSpec(compiled.key, preprocess_of(model), compiled.precision, "onnx")
