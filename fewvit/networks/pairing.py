"""`--model M --head H`: M embeds, and H fits the memory."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from fewvit.errors import FewvitError
from fewvit.files import PathLike
from fewvit.heads import registry
from fewvit.heads.calls import is_layer, load_weights, overrides
from fewvit.heads.contract import Head
from fewvit.heads.records import Shape
from fewvit.heads.registry import HeadLike, HeadSpec
from fewvit.heads.scoring import TorchFitter
from fewvit.heads.slips import slips_of
from fewvit.networks.devices import choose_device
from fewvit.networks.effects import require_effects
from fewvit.networks.model import (
    Model,
    untrained,
)
from fewvit.settings import TRAINING_SETTINGS, Settings, resolve
from fewvit.tensors import pack_tensors

DEFAULT_HEAD = "whitened"


def pair(
    model: Model | PathLike | None,
    head: HeadLike,
    options: Mapping[str, Any],
    device: str,
    may_idle: Collection[str] = (),
    seed: int = 0,
    joined: int = 0,
) -> tuple[Model, TorchFitter]:
    """Return the model that embeds, and the head that fits: by default the model's own.

    Options that change no answer stop it, unless they `may_idle`. `seed` starts any new weights.
    Other encoders have `joined` so many values to each embedding.
    """
    target, plugin = choose_device(device), registry.find(head) if head else None
    if model is not None and not isinstance(model, Model):
        model = Model.load(model, device=device)
    plugin = plugin or (registry.find(DEFAULT_HEAD) if model is None else model.spec.plugin())
    settings, own = plugin.separate(options)
    for name in sorted(settings.keys() & TRAINING_SETTINGS):
        raise FewvitError(f"Option {name} applies only to training.")
    spec, head_embeds = HeadSpec.of(plugin, own), True
    if model is None:
        resolved = resolve(plugin.load().suggests, {"seed": seed}, settings)
        model = untrained(resolved, spec, chosen=settings)
    else:
        require_same_settings(model.settings, settings)
        head_embeds = plugin.name != model.spec.name and _needs_its_embedding(plugin.load())
        if head_embeds:
            model = model.with_head(spec, spec.create(model.labels, model.shape, seed))
    model = model.to(target).eval()
    # The model's own head fits with its trained weights, and any other starts afresh.
    is_own = plugin.name == model.spec.name
    trained = is_own and not head_embeds
    usual = model.spec.options if trained else {}
    excused = {name: value for name, value in own.items() if name in may_idle and head_embeds}
    spec = HeadSpec.of(plugin, usual | own)
    require_effects(model, HeadSpec.of(plugin, usual | excused), spec, trained, head_embeds)
    labels, shape = model.labels, model.shape
    if not is_own:
        labels, shape = [], Shape(len(model.blank_vector()) + joined, shape.grid)
    fitting = spec.create(labels, shape, seed)
    if is_own:
        load_weights(fitting, model.head.state_dict(), spec)
    fitter = TorchFitter(spec, labels, shape, pack_tensors(fitting.state_dict()))
    fitter.head = fitting
    return model, fitter


def require_same_settings(fixed: Settings, asked: Mapping[str, Any]) -> None:
    wanted = Settings.parse(asked)
    for name in asked:
        if getattr(wanted, name) != getattr(fixed, name):
            raise FewvitError(
                f"The model fixes {name} at {getattr(fixed, name)}. Drop --model, or else the "
                "option or recipe that sets it."
            )


def _needs_its_embedding(head: type[Head]) -> bool:
    """A memory's rule suits any vector, but a head's own `score` reads what its `embed` wrote."""
    return overrides(head, "embed") and overrides(head, "score")


def doubts_about(model: Model, fitter: TorchFitter, seed: int = 0) -> Iterator[str]:
    """Yield what a user should know before trusting a pair that was made with this `seed`."""
    head, name = fitter.head, fitter.spec.name
    yield from (f"In the head {name}, {slip}" for slip in slips_of(head))
    if any(_has_untrained_layers(fitter, start) for start in {model.settings.seed, seed}):
        yield (
            f"The head {name} has layers that were never trained. Train it with `fewvit "
            "episode-train`, and give that --model."
        )
    if (
        name != model.spec.name
        and overrides(head, "embed")
        and _embeds_otherwise(model, fitter.spec)
    ):
        yield f"The model embeds, so the head {name} only fits, and its own `embed` is not used."


def _has_untrained_layers(fitter: TorchFitter, seed: int) -> bool:
    fresh = fitter.spec.create(fitter.labels, fitter.shape, seed)
    pairs = zip(fitter.head.parameters(), fresh.parameters(), strict=True)
    same = [torch.equal(mine, new) for mine, new in pairs if is_layer(mine)]
    return bool(same) and all(same)


def _embeds_otherwise(model: Model, spec: HeadSpec) -> bool:
    try:
        return not model.embeds_class_token(spec.create([], model.shape).to(model.device))
    except FewvitError:  # It cannot even read this backbone.
        return True
