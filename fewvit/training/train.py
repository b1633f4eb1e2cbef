"""`fewvit.train`: from data and choices to a trained model."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from fewvit.data.dataset import Data, load_examples
from fewvit.data.pixels import Preprocess
from fewvit.errors import FewvitError, listing, log, plural
from fewvit.heads import registry
from fewvit.heads.contract import Head
from fewvit.models.model import Model, is_model, untrained, write_model
from fewvit.runtime.cache import digest
from fewvit.runtime.embedding import report_unreadable
from fewvit.settings import Settings, resolve
from fewvit.settings.recipes import Recipe, load_recipe
from fewvit.system import ranks as processes
from fewvit.system.devices import choose_device
from fewvit.system.files import PathLike, write_whole
from fewvit.system.outputs import Output
from fewvit.system.tensors import hash_tensors
from fewvit.training import budget, checkpoint
from fewvit.training.curves import CURVES, draw_curves
from fewvit.training.feed import CachedFeed, LiveFeed, Rows, decode_all
from fewvit.training.loop import Loop, learns_nothing
from fewvit.training.output import claim_run, require_no_other_model
from fewvit.training.plan import make_plan
from fewvit.training.step import Step
from fewvit.training.validation import Validator

DEFAULT_HEAD = "protonet"


@dataclass(frozen=True)
class Request:
    data: Data
    val: Data | None
    spec: registry.HeadSpec
    settings: Settings
    chosen: Collection[str]  # The options that the user gave, beyond any recipe.
    strict: bool
    device: torch.device
    started: float


def train(
    data: Data,
    out: PathLike | None = None,
    *,
    head: str | type[Head] | None = None,
    recipe: PathLike | None = None,
    val: Data | None = None,
    resume: bool = False,
    force: bool = False,
    strict: bool = False,
    device: str = "auto",
    **options: Any,
) -> Model:
    """Train a head and the last blocks of a backbone, and save the model in `out` if given.

    `options` are settings (`backbone`, `ways`, `minutes`, ...) and the head's own options.
    """
    started = budget.start()
    target = choose_device(device)
    ranks = processes.join(target)
    with claim_run(out, resume, force) as (output, resumed):
        if resume and output and not resumed and is_model(output.path):
            log.warning(f"The run in {output.path} has finished, so there is nothing to resume.")
            return Model.load(output.path, head=head, device=device)
        spec, settings = _choose(head, recipe, options, resumed)
        request = Request(data, val, spec, settings, options.keys(), strict, target, started)
        return _run(request, output, resumed, ranks)


def _run(
    request: Request, output: Output | None, resumed: checkpoint.Run | None, ranks: processes.Ranks
) -> Model:
    spec, settings, strict = request.spec, request.settings, request.strict
    folder = output.path if output else None
    examples = load_examples(request.data, strict)
    count = len(examples)
    examples += load_examples(request.val, strict) if request.val is not None else []
    pixels, hashes, errors = decode_all(examples, Preprocess(settings.size, settings.fit), folder)
    report_unreadable(examples, errors, strict)
    own, held = [i for i in hashes if i < count], [i for i in hashes if i >= count]
    plan = make_plan(examples, own, held, settings, request.chosen, strict)
    identity = digest(
        [(hashes[i], examples[i].label, examples[i].group, i < count) for i in hashes]
    )

    labels = (examples[i].label for i in plan.train)
    model = untrained(plan.settings, spec, labels, request.chosen).to(request.device)
    start = model.backbone.pinned or hash_tensors(model.backbone.state_dict())
    run = resumed or checkpoint.Run(asdict(spec), settings.to_json(), identity, start)
    if (run.data, run.start) != (identity, start):
        changed = "images, labels or --val" if run.data != identity else "pretrained weights"
        raise FewvitError(f"Cannot resume: the {changed} have changed. Start again with --force.")
    _unfreeze(model)
    feed = _feed(model, pixels, folder)
    step = Step(model, feed, feed.plain(plan.train[:1]))
    validator = Validator(examples, plan, feed, step) if len(plan.held_out) else None
    log.info(
        f"Training {spec.name} on {plural(len(plan.train), 'image')} of "
        f"{plural(len(model.labels), 'label')}, on {request.device}"
        + (f", from episode {run.episode}." if resumed else ".")
    )
    if output:
        output.require_free()
    had_curves = bool(folder and (folder / CURVES).exists())
    ranks.gather(None)  # Every process has judged the folder before one writes to it.
    with torch.random.fork_rng(devices=[]):
        Loop(run, plan, feed, step, validator, folder, ranks, request.started).train()

    validation = validator.description if validator else None
    model.backbone.fuse_attention(True)
    model.trained_on = sorted({hashes[i][:16] for i in plan.train})
    model.summary = _summarise(run, validation)
    if output and ranks.leads:
        require_no_other_model(output)
        write_model(model, output.path)
        if (output.path / CURVES).exists() and not had_curves:
            log.warning(f"{output.path / CURVES} appeared during training, and was left alone.")
        else:
            write_whole(output.path / CURVES, draw_curves(run.log, run.best_episode, validation))
        (output.path / checkpoint.NAME).unlink(missing_ok=True)
    ranks.gather(None)
    return model


def _choose(
    head: str | type[Head] | None,
    recipe: PathLike | None,
    options: Mapping[str, Any],
    resumed: checkpoint.Run | None,
) -> tuple[registry.HeadSpec, Settings]:
    """Lay flags over the recipe, over the head's suggestions or else the resumed run's settings."""
    given = load_recipe(recipe) if recipe else Recipe()
    from_recipe, head = registry.recipe_options(given, head), head or given.head
    if resumed and not head:
        plugin = registry.HeadSpec(**resumed.head).plugin()
    else:
        plugin = registry.find(head or DEFAULT_HEAD)
    recipe_settings, recipe_own = plugin.separate(from_recipe)
    flags, own = plugin.separate(options)
    if not resumed:
        settings = resolve(plugin.load().suggests, recipe_settings, flags)
        return registry.HeadSpec.of(plugin, recipe_own | own), settings
    stored = {k: v for k, v in resumed.settings.items() if k != "minutes"}
    settings = resolve(stored, {"minutes": resumed.settings["minutes"]}, recipe_settings, flags)
    spec = registry.HeadSpec.of(plugin, resumed.head["options"] | recipe_own | own)
    then = {"head": resumed.head["name"], **resumed.settings, **resumed.head["options"]}
    now = {"head": spec.name, **settings.to_json(), **spec.options}
    if changes := [f"{k} was {v}" for k, v in then.items() if now.get(k) != v and k != "chunk"]:
        raise FewvitError(f"Cannot resume with other settings: {listing(changes)}. Or use --force.")
    return spec, settings


def _unfreeze(model: Model) -> None:
    settings = model.settings
    model.backbone.unfreeze(settings.train_blocks)
    # A head's temperature alone changes no answer.
    head_weights = sum(p.numel() for p in model.head.parameters() if p.requires_grad)
    if not (settings.train_blocks and settings.lr) and not (head_weights > 1 and settings.head_lr):
        raise learns_nothing("the backbone is frozen, and the head has no weights to train")


def _feed(model: Model, pixels: Rows, folder: Path | None) -> LiveFeed:
    settings = model.settings
    if model.backbone.frozen and settings.views and not (settings.turns or settings.join):
        return CachedFeed(model, pixels, folder)
    return LiveFeed(model, pixels)


def _summarise(run: checkpoint.Run, validation: str | None) -> dict[str, Any]:
    if run.before is None or run.best is None:
        verdict = "Nothing was held out, so there is no verdict. The last weights are kept."
    else:
        if run.best > run.before:
            outcome = f"Training helped; the weights of episode {run.best_episode} are kept."
        elif run.best_episode:
            outcome = "Training made no measurable difference here."
        else:
            outcome = "Training did not help, so the untrained weights are kept."
        verdict = (
            f"Accuracy on {validation}: {run.before:.1%} before, {run.best:.1%} after. {outcome}"
        )
    return {
        "episodes": run.episode,
        "seconds": round(run.seconds, 1),
        "before": run.before,
        "after": run.best,
        "verdict": verdict,
    }
