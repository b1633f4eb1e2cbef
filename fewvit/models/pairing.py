"""`--model M --head H`: M embeds, and H fits the memory."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from fewvit.errors import FewvitError
from fewvit.heads import registry
from fewvit.heads.contract import Head, Shape
from fewvit.heads.registry import HeadSpec
from fewvit.models.effects import require_effects
from fewvit.models.fitter import Fitter
from fewvit.models.model import Model, blank_pixels, load_weights, untrained
from fewvit.settings import Settings, resolve
from fewvit.settings.fields import TRAINING_SETTINGS
from fewvit.system.devices import choose_device
from fewvit.system.files import PathLike

DEFAULT_HEAD = "whitened"


def pair(
    model: Model | PathLike | None,
    heads: Sequence[str | type[Head]],
    options: Mapping[str, Any],
    device: str,
    may_idle: Collection[str] = (),
) -> tuple[Model, list[Fitter]]:
    """Return the model that embeds, and a fitter for each head or else for the default one.

    Options that change no answer stop it, unless they `may_idle`.
    """
    target = choose_device(device)
    plugins = [registry.find(head) for head in heads]
    if model is not None and not isinstance(model, Model):
        model = Model.load(model, device=device)
    plugins = plugins or [registry.find(DEFAULT_HEAD) if model is None else model.spec.plugin()]
    settings = _settings_among(options, plugins)
    if model is not None:
        _require_same(model.settings, settings)
    head_embeds = model is None and len(plugins) == 1
    if head_embeds:
        (plugin,) = plugins
        spec = HeadSpec.of(plugin, _options_of(plugin, options))
        model = untrained(resolve(plugin.load().suggests, settings), spec, chosen=settings)
    elif model is None:  # Rivals share the plain class token.
        spec = HeadSpec.of(registry.find(DEFAULT_HEAD), {})
        model = untrained(resolve({}, settings), spec, chosen=settings)
    assert model is not None
    model = model.to(target).eval()
    return model, [
        _fitter(model, p, _options_of(p, options), head_embeds, may_idle) for p in plugins
    ]


def _settings_among(
    options: Mapping[str, Any], plugins: Sequence[registry.Plugin]
) -> dict[str, Any]:
    """Return the options that belong to no head. They must be settings of the backbone."""
    of_heads = {name for plugin in plugins for name in plugin.options()}
    settings, _ = plugins[0].separate({k: v for k, v in options.items() if k not in of_heads})
    for name in settings:
        if name in TRAINING_SETTINGS:
            raise FewvitError(f"Option {name} applies only to training.")
    return settings


def _require_same(fixed: Settings, asked: Mapping[str, Any]) -> None:
    wanted = Settings.parse(asked)
    for name in asked:
        if getattr(wanted, name) != getattr(fixed, name):
            raise FewvitError(
                f"The model fixes {name} at {getattr(fixed, name)}. Drop --model, or else the "
                "option or recipe that sets it."
            )


def _options_of(plugin: registry.Plugin, options: Mapping[str, Any]) -> dict[str, Any]:
    return plugin.separate({k: v for k, v in options.items() if k in plugin.options()})[1]


def _fitter(
    model: Model,
    plugin: registry.Plugin,
    options: dict[str, Any],
    head_embeds: bool,
    may_idle: Collection[str],
) -> Fitter:
    """The model's own head fits with its trained weights, and any other starts afresh."""
    is_own = plugin.name == model.spec.name
    trained = is_own and not head_embeds
    usual = HeadSpec.of(plugin, model.spec.options if trained else {})
    spec = HeadSpec.of(plugin, usual.options | options)
    labels, shape = (model.labels, model.shape) if is_own else ([], embedding_shape(model))
    excused = {name: value for name, value in options.items() if name in may_idle and head_embeds}
    require_effects(model, HeadSpec.of(plugin, usual.options | excused), spec, trained, head_embeds)
    head = spec.create(labels, shape)
    if is_own:
        load_weights(head, model.head.state_dict(), spec)
    return Fitter(spec, labels, shape, head)


@torch.no_grad()
def embedding_shape(model: Model) -> Shape:
    return Shape(model(blank_pixels(model)).shape[1], model.shape.grid)
