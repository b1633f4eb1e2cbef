"""`--model M --head H`: M embeds, and H fits the memory."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from fewvit.errors import FewvitError
from fewvit.files import PathLike
from fewvit.heads import registry
from fewvit.heads.calls import is_layer, overrides
from fewvit.heads.contract import Head
from fewvit.heads.fitter import Fitter
from fewvit.heads.records import Shape
from fewvit.heads.registry import HeadSpec
from fewvit.heads.slips import slips_of
from fewvit.networks.devices import choose_device
from fewvit.networks.effects import require_effects
from fewvit.networks.model import (
    Model,
    blank_pixels,
    device_of,
    embeds_class_token,
    load_weights,
    untrained,
    with_head,
)
from fewvit.settings import TRAINING_SETTINGS, Settings, resolve

DEFAULT_HEAD = "whitened"


def pair(
    model: Model | PathLike | None,
    head: str | type[Head] | None,
    options: Mapping[str, Any],
    device: str,
    may_idle: Collection[str] = (),
    seed: int = 0,
) -> tuple[Model, Fitter]:
    """Return the model that embeds, and the head that fits: by default the model's own.

    Options that change no answer stop it, unless they `may_idle`. `seed` starts any new weights.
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
            model = with_head(model, spec, spec.create(model.labels, model.shape, seed))
    model = model.to(target).eval()
    return model, _fitter(model, plugin, own, head_embeds, may_idle, seed)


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


def _fitter(
    model: Model,
    plugin: registry.Plugin,
    options: dict[str, Any],
    head_embeds: bool,
    may_idle: Collection[str],
    seed: int,
) -> Fitter:
    """The model's own head fits with its trained weights, and any other starts afresh."""
    is_own = plugin.name == model.spec.name
    trained = is_own and not head_embeds
    usual = HeadSpec.of(plugin, model.spec.options if trained else {})
    spec = HeadSpec.of(plugin, usual.options | options)
    labels, shape = (model.labels, model.shape) if is_own else ([], embedding_shape(model))
    excused = {name: value for name, value in options.items() if name in may_idle and head_embeds}
    require_effects(model, HeadSpec.of(plugin, usual.options | excused), spec, trained, head_embeds)
    head = spec.create(labels, shape, seed)
    if is_own:
        load_weights(head, model.head.state_dict(), spec)
    return Fitter(spec, labels, shape, head)


def doubts_about(model: Model, fitter: Fitter, seed: int = 0) -> Iterator[str]:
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


def _has_untrained_layers(fitter: Fitter, seed: int) -> bool:
    fresh = fitter.spec.create(fitter.labels, fitter.shape, seed)
    pairs = zip(fitter.head.parameters(), fresh.parameters(), strict=True)
    same = [torch.equal(mine, new) for mine, new in pairs if is_layer(mine)]
    return bool(same) and all(same)


def _embeds_otherwise(model: Model, spec: HeadSpec) -> bool:
    try:
        return not embeds_class_token(model, spec.create([], model.shape).to(device_of(model)))
    except FewvitError:  # It cannot even read this backbone.
        return True


@torch.no_grad()
def embedding_shape(model: Model) -> Shape:
    return Shape(model(blank_pixels(model)).shape[1], model.shape.grid)
