"""`fewvit.train`: from data and choices to a trained model."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fewvit import ranks as processes
from fewvit.datasets.reading import Data
from fewvit.errors import log, plural
from fewvit.files import PathLike
from fewvit.heads import registry
from fewvit.heads.calls import overrides, seeded
from fewvit.heads.registry import HeadLike
from fewvit.images.decoding import short
from fewvit.networks.devices import choose_device
from fewvit.networks.model import Model, is_model
from fewvit.outputs import Output
from fewvit.settings import Settings
from fewvit.tensors import hash_tensors
from fewvit.training import budget, checkpoint
from fewvit.training.feed import make_feed
from fewvit.training.harm import without_harm
from fewvit.training.loop import Loop, learns_nothing
from fewvit.training.output import RunFiles, claim_run
from fewvit.training.photos import Photos, read_photos
from fewvit.training.plan import Plan, make_plan
from fewvit.training.start import (
    asked_of,
    cannot_resume,
    choose,
    open_parent,
    require_same_photos,
    starting_model,
)
from fewvit.training.step import Step
from fewvit.training.validation import Validator, summarise

CLOSING_SECONDS = 3.0  # Kept back from --minutes, to save the model and draw its curves.


@dataclass(frozen=True)
class Request:
    photos: Photos
    spec: registry.HeadSpec
    settings: Settings
    strict: bool
    device: torch.device
    started: float
    parent: Model | None


def train(
    data: Data,
    out: PathLike | None = None,
    *,
    head: HeadLike = None,
    model: Model | PathLike | None = None,
    recipe: PathLike | None = None,
    val: Data | None = None,
    label_column: str | None = None,
    resume: bool = False,
    force: bool = False,
    strict: bool = False,
    device: str = "auto",
    **options: Any,
) -> Model:
    """Train a head and the last blocks of a backbone, and save the model in `out` if given.

    It starts from a pretrained backbone, or from a trained `model`, which stays as it is.
    `options` are settings (`backbone`, `ways`, `minutes`, ...) and the head's own options.
    """
    started = budget.start()
    target = choose_device(device)
    ranks = processes.join(target)
    with claim_run(out, resume, force) as (output, resumed):
        finished = None
        if resume and output and not resumed and is_model(output.path):
            finished = Model.load(output.path, head=head, device=device)
        earlier = asked_of(finished) if finished else resumed.asked if resumed else None
        if model is None and earlier and not finished:
            model = earlier.model
        if head:
            registry.find(head)  # It may supply the code of the model's head.
        parent = open_parent(model)
        spec, settings = choose(head, recipe, options, earlier, parent)
        chosen = earlier.chosen if earlier else sorted(options)
        folder = output.path if output else None
        photos = read_photos(data, val, settings, strict, folder, label_column)
        if earlier:
            require_same_photos(photos, earlier, finished)
        if finished:
            log.warning(f"The run in {out} has finished, so there is nothing to resume.")
            return finished
        place = None if isinstance(model, Model | None) else str(Path(model).absolute())
        asked = checkpoint.Asked(asdict(spec), settings.to_json(), chosen, photos.identity, place)
        request = Request(photos, spec, settings, strict, target, started, parent)
        return _run(request, resumed or checkpoint.Run(asked), output, ranks)


def _run(
    request: Request, run: checkpoint.Run, output: Output | None, ranks: processes.Ranks
) -> Model:
    photos, chosen = request.photos, run.asked.chosen
    examples, folder = photos.examples, output.path if output else None
    plan = make_plan(examples, photos.own, photos.held, request.settings, chosen, request.strict)
    plan.settings = without_harm(plan.settings, chosen, photos, plan.train.tolist())
    labels = [examples[i].label for i in plan.train]
    model = starting_model(plan.settings, request.spec, labels, chosen, request.parent)
    model.to(request.device)
    if request.parent:
        _warn_if_not_new(request.parent, photos, plan)
    start = model.backbone.pinned or hash_tensors(model.backbone.state_dict())
    if run.start not in ("", start):
        raise cannot_resume("the pretrained weights or --model have changed")
    run.start = start
    _unfreeze(model)
    feed = make_feed(model, photos.pixels, folder)
    step = Step(model, feed, feed.plain(plan.train[:1]))
    validator = Validator(examples, plan, step) if len(plan.held_out) else None
    log.info(
        f"Training {request.spec.name} on {plural(len(plan.train), 'image')} of "
        f"{plural(len(model.labels), 'label')}, on {request.device}"
        + (f", from episode {run.episode}." if run.episode else ".")
    )
    if output:
        output.require_free()
    files = RunFiles(output, run) if output and ranks.leads else None
    ranks.gather(None)  # Every process has judged the folder before one writes to it.
    limits = _budget(plan.settings, request.started)
    on_log = files.update_log if files else None
    loop = Loop(run, plan, feed, step, validator, folder, ranks, limits, on_log)
    try:
        with torch.random.fork_rng(devices=[]):
            loop.train()
    except KeyboardInterrupt:
        if files and checkpoint.is_in(files.folder):
            log.warning(f"Stopped at episode {run.episode}. Add --resume to continue.")
        raise

    validation = validator.description if validator else None
    _prepare(step, plan, labels)
    model.backbone.fuse_attention(True)
    model.trained_on = sorted({*model.trained_on, *(short(photos.hashes[i]) for i in plan.train)})
    model.summary = summarise(run, validation)
    model.asked = asdict(replace(run.asked, model=None))  # A model names no path of its maker's.
    if files:
        files.finish(model, validation)
    ranks.gather(None)
    return model


def _budget(settings: Settings, started: float) -> budget.Budget:
    if settings.minutes is None:
        return budget.Budget(started, episodes=settings.episodes)
    return budget.Budget(started, seconds=settings.minutes * 60 - CLOSING_SECONDS)


def _unfreeze(model: Model) -> None:
    settings = model.settings
    model.backbone.unfreeze(settings.train_blocks)
    # A head's temperature alone changes no answer.
    head_weights = sum(p.numel() for p in model.head.parameters() if p.requires_grad)
    if not (settings.train_blocks and settings.lr) and not (head_weights > 1 and settings.head_lr):
        raise learns_nothing("the backbone is frozen, and the head has no weights to train")


@torch.no_grad()
def _prepare(step: Step, plan: Plan, labels: list[str]) -> None:
    head = step.model.head
    if overrides(head, "prepare"):
        embeddings, classes = (
            step.embed_plain(plan.train),
            np.unique(labels, return_inverse=True)[1],
        )
        with seeded(plan.settings.seed):
            head.prepare(embeddings, torch.from_numpy(classes).to(embeddings.device))


def _warn_if_not_new(parent: Model, photos: Photos, plan: Plan) -> None:
    held_out = {short(photos.hashes[i]) for i in plan.held_out}
    if seen := held_out.intersection(parent.trained_on):
        log.warning(
            f"The model was trained on {plural(len(seen), 'image')} of those held out, which "
            "makes the validation look too good. Give --val other photos for a fair verdict."
        )
