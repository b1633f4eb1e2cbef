"""`fewvit.train`: from data and choices to a trained model."""

import copy
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fewvit import ranks as processes
from fewvit.datasets.examples import Dataset
from fewvit.datasets.problems import judge
from fewvit.datasets.reading import VALIDATION, Data, load_data
from fewvit.datasets.vetting import extents_of
from fewvit.errors import FewvitError, listing, log, plural
from fewvit.files import PathLike
from fewvit.heads import registry
from fewvit.heads.calls import load_weights, overrides, seeded
from fewvit.heads.registry import HeadLike, HeadSpec
from fewvit.images.decoding import short
from fewvit.images.levels import widened
from fewvit.images.resizing import Preprocess
from fewvit.networks.devices import choose_device
from fewvit.networks.model import Model, is_model, untrained
from fewvit.networks.pairing import require_same_settings
from fewvit.outputs import Output
from fewvit.settings import BACKBONE_SETTINGS, Settings, resolve
from fewvit.tensors import hash_tensors
from fewvit.training import budget, checkpoint
from fewvit.training.augment import without_harm
from fewvit.training.checkpoint import Asked, Run
from fewvit.training.feed import make_feed
from fewvit.training.loop import Loop, learns_nothing
from fewvit.training.output import RunFiles, claim_run
from fewvit.training.photos import Photos, decode
from fewvit.training.plan import Plan, make_plan
from fewvit.training.step import Step
from fewvit.training.validation import Validator, summarise

CLOSING_SECONDS = 3.0  # Kept back from --minutes, to save the model and draw its curves.
DEFAULT_HEAD = "protonet"
MAY_CHANGE = {"chunk"}  # It bounds memory, and leaves the update as it is.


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
    strict: bool = True,
    device: str = "auto",
    **options: Any,
) -> Model:
    """Train a head and the last blocks of a backbone, and save the model in `out` if given.

    It starts from a pretrained backbone, or from a trained `model`, which stays as it is.
    `options` are settings (`backbone`, `ways`, `minutes`, ...) and the head's own options.
    """
    started = budget.start()
    target = choose_device(device)
    processes.join(target)
    with claim_run(out, resume, force) as (output, resumed):
        finished = None
        if resume and output and not resumed and is_model(output.path):
            finished = Model.load(output.path, head=head, device=device)
        earlier = resumed.asked if resumed else None
        if finished and finished.asked:
            earlier = Asked(**finished.asked)
        if model is None and earlier and not finished:
            model = earlier.model
        if head:
            registry.find(head)  # It may supply the code of the model's head.
        if isinstance(model, Model | None):
            parent, place = copy.deepcopy(model), None  # Training changes it.
        else:
            parent, place = Model.load(model, device="cpu"), str(Path(model).absolute())
        spec, settings = choose(head, recipe, options, earlier, parent)
        chosen = earlier.chosen if earlier else sorted(options)
        folder = output.path if output else None
        own = load_data(data, label_column)
        held = Dataset([], "nothing") if val is None else load_data(val, label_column, VALIDATION)
        judge(own.problems + held.problems, strict)
        learned = parent.learned_levels if parent else None
        levels = widened(learned, extents_of(e.image for e in own.examples + held.examples))
        preprocess = Preprocess(settings.size, settings.fit, levels)
        photos = decode(own.examples, held.examples, preprocess, folder)
        if earlier and earlier.data != photos.identity:
            raise cannot_resume("the images, labels or --val have changed")
        if finished:
            log.warning(f"The run in {out} has finished, so there is nothing to resume.")
            return finished
        asked = Asked(asdict(spec), settings.to_json(), chosen, photos.identity, place)
        plan = make_plan(photos.examples, photos.own, photos.held, settings, chosen)
        judge(plan.problems, strict)
        plan.settings = without_harm(plan.settings, chosen, photos, plan.train.tolist())
        if parent:
            _warn_if_not_new(parent, photos, plan)
        labels = (photos.examples[i].label for i in plan.train)
        fresh = starting_model(plan.settings, spec, labels, chosen, parent).to(target)
        fresh.levels = levels
        return _run(fresh, photos, plan, resumed or Run(asked), output, started)


def _run(
    model: Model, photos: Photos, plan: Plan, run: Run, output: Output | None, started: float
) -> Model:
    examples, folder, ranks = photos.examples, output.path if output else None, processes.current()
    start = model.backbone.pinned or hash_tensors(model.backbone.state_dict())
    if run.start not in ("", start):
        raise cannot_resume("the pretrained weights or --model have changed")
    run.start = start
    _unfreeze(model)
    feed = make_feed(model, photos.pixels, folder)
    step = Step(model, feed, feed.plain(plan.train[:1]))
    validator = Validator(examples, plan, step) if len(plan.held_out) else None
    log.info(
        f"Training {model.spec.name} on {plural(len(plan.train), 'image')} of "
        f"{plural(len(model.labels), 'label')}, on {model.device}"
        + (f", from episode {run.episode}." if run.episode else ".")
    )
    if output:
        output.require_free()
    files = RunFiles(output, run) if output and ranks.leads else None
    ranks.gather(None)  # Every process has judged the folder before one writes to it.
    limits = budget.Budget(started, episodes=plan.settings.episodes)
    if plan.settings.minutes is not None:
        limits = budget.Budget(started, seconds=plan.settings.minutes * 60 - CLOSING_SECONDS)
    on_log = files.update_log if files else None
    loop = Loop(run, plan, feed, step, validator, folder, ranks, limits, on_log)
    try:
        loop.train()
    except KeyboardInterrupt:
        if files and checkpoint.is_in(files.folder):
            log.warning(f"Stopped at episode {run.episode}. Add --resume to continue.")
        raise

    validation = validator.description if validator else None
    _prepare(step, plan, [examples[i].label for i in plan.train])
    model.backbone.fuse_attention(True)
    model.trained_on = sorted({*model.trained_on, *(short(photos.hashes[i]) for i in plan.train)})
    model.summary = summarise(run, validation)
    model.asked = asdict(replace(run.asked, model=None))  # A model names no path of its maker's.
    if files:
        files.finish(model, validation)
    ranks.gather(None)
    return model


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
        embeddings = step.embed_plain(plan.train)
        classes = np.unique(labels, return_inverse=True)[1]
        with seeded(plan.settings.seed):
            head.prepare(embeddings, torch.from_numpy(classes).to(embeddings.device))


def _warn_if_not_new(parent: Model, photos: Photos, plan: Plan) -> None:
    held_out = {short(photos.hashes[i]) for i in plan.held_out}
    if seen := held_out.intersection(parent.trained_on):
        log.warning(
            f"The model was trained on {plural(len(seen), 'image')} of those held out, which "
            "makes the validation look too good. Give --val other photos for a fair verdict."
        )


def choose(
    head: HeadLike,
    recipe: PathLike | None,
    options: Mapping[str, Any],
    earlier: Asked | None,
    parent: Model | None = None,
) -> tuple[registry.HeadSpec, Settings]:
    """Lay flags over the recipe, over the head's suggestions or else the earlier settings.

    A `parent` model fixes the backbone's settings, and gives the head unless another is named.
    """
    head, from_recipe, *_ = registry.load_recipe(recipe, head)
    if earlier and not head:
        plugin = registry.HeadSpec(**earlier.head).plugin()
    elif parent and not head:
        plugin = parent.spec.plugin()
    else:
        plugin = registry.find(head or DEFAULT_HEAD)
    recipe_settings, recipe_own = plugin.separate(from_recipe)
    flags, own = plugin.separate(options)
    if not earlier:
        fixed = _fixed_by(parent, recipe_settings | flags) if parent else {}
        settings = resolve(plugin.load().suggests, fixed, recipe_settings, flags)
        inherited = parent.spec.full_options() if parent and parent.spec.name == plugin.name else {}
        return registry.HeadSpec.of(plugin, inherited | recipe_own | own), settings
    stored = dict(earlier.settings)
    budget = {"minutes": stored.pop("minutes")}  # One layer may not hold both kinds of budget.
    settings = resolve(stored, budget, recipe_settings, flags)
    was = HeadSpec(**earlier.head).full_options()
    spec = HeadSpec.of(plugin, was | recipe_own | own)
    then = {"head": earlier.head["name"], **Settings.parse(earlier.settings).to_json(), **was}
    now = {"head": spec.name, **settings.to_json(), **spec.options}
    changed = [name for name in then if now.get(name) != then[name] and name not in MAY_CHANGE]
    if changed:
        raise cannot_resume(listing([f"{name} was {then[name]}" for name in changed]))
    return spec, settings


def _fixed_by(parent: Model, asked: Mapping[str, Any]) -> dict[str, Any]:
    require_same_settings(parent.settings, {k: asked[k] for k in BACKBONE_SETTINGS if k in asked})
    return {name: getattr(parent.settings, name) for name in BACKBONE_SETTINGS}


def cannot_resume(reason: str) -> FewvitError:
    return FewvitError(f"Cannot resume: {reason}. To start again, give --force and not --resume.")


def starting_model(
    settings: Settings,
    spec: HeadSpec,
    labels: Iterable[str],
    chosen: Collection[str],
    parent: Model | None,
) -> Model:
    if parent is None:
        return untrained(settings, spec, labels, chosen)
    model = Model(settings, spec, sorted(set(labels)), parent.backbone)
    model.trained_on = parent.trained_on
    model.earlier_labels = sorted({*parent.labels, *parent.earlier_labels} - {*model.labels})
    if spec.name == parent.spec.name and not _took_head_weights(model, parent):
        log.warning("The model's head was made for other labels or options, so it starts afresh.")
    if parent.spec.name != spec.name and not parent.embeds_class_token(parent.head):
        log.warning(
            f"The model's head {parent.spec.name} embeds in its own way, and {spec.name} takes "
            "only the backbone. So this run may start far below the model's accuracy."
        )
    return model


def _took_head_weights(model: Model, parent: Model) -> bool:
    """A head with classes of its own has a weight for each, which other labels cannot take over."""
    if model.labels == parent.labels or not overrides(model.head, "decode"):
        with suppress(FewvitError):
            head = copy.deepcopy(model.head)
            load_weights(head, parent.head.state_dict(), model.spec)
            model.head = head.to(model.device)
            return True
    return False
