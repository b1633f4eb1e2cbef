"""`fewvit.train`: from data and choices to a trained model."""

from dataclasses import asdict, dataclass
from typing import Any

import torch

from fewvit.data.dataset import Data
from fewvit.data.images import short
from fewvit.errors import log, plural
from fewvit.heads import registry
from fewvit.heads.contract import Head
from fewvit.models.model import Model, is_model, untrained
from fewvit.settings import Settings
from fewvit.system import ranks as processes
from fewvit.system.devices import choose_device
from fewvit.system.files import PathLike
from fewvit.system.outputs import Output
from fewvit.system.tensors import hash_tensors
from fewvit.training import budget, checkpoint
from fewvit.training.feed import make_feed
from fewvit.training.harm import without_harm
from fewvit.training.loop import Loop, learns_nothing
from fewvit.training.output import RunFiles, claim_run
from fewvit.training.photos import Photos, read_photos
from fewvit.training.plan import make_plan
from fewvit.training.resuming import asked_of, cannot_resume, choose, require_same_photos
from fewvit.training.step import Step
from fewvit.training.validation import Validator

CLOSING_SECONDS = 3.0  # Kept back from --minutes, to save the model and draw its curves.


@dataclass(frozen=True)
class Request:
    photos: Photos
    spec: registry.HeadSpec
    settings: Settings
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
        finished = None
        if resume and output and not resumed and is_model(output.path):
            finished = Model.load(output.path, head=head, device=device)
        earlier = asked_of(finished) if finished else resumed.asked if resumed else None
        spec, settings = choose(head, recipe, options, earlier)
        chosen = earlier.chosen if earlier else sorted(options)
        photos = read_photos(data, val, settings, strict, output.path if output else None)
        if earlier:
            require_same_photos(photos, earlier, finished)
        if finished:
            log.warning(f"The run in {out} has finished, so there is nothing to resume.")
            return finished
        asked = checkpoint.Asked(asdict(spec), settings.to_json(), chosen, photos.identity)
        request = Request(photos, spec, settings, strict, target, started)
        return _run(request, resumed or checkpoint.Run(asked), output, ranks)


def _run(
    request: Request, run: checkpoint.Run, output: Output | None, ranks: processes.Ranks
) -> Model:
    photos, chosen = request.photos, run.asked.chosen
    examples, folder = photos.examples, output.path if output else None
    plan = make_plan(examples, photos.own, photos.held, request.settings, chosen, request.strict)
    plan.settings = without_harm(plan.settings, chosen, photos, plan.train.tolist())
    labels = (examples[i].label for i in plan.train)
    model = untrained(plan.settings, request.spec, labels, chosen).to(request.device)
    start = model.backbone.pinned or hash_tensors(model.backbone.state_dict())
    if run.start not in ("", start):
        raise cannot_resume("the pretrained weights have changed")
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
    model.backbone.fuse_attention(True)
    model.trained_on = sorted({short(photos.hashes[i]) for i in plan.train})
    model.summary, model._asked = _summarise(run, validation), asdict(run.asked)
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
