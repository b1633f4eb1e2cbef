"""`--model M --head H`: M embeds, and H fits the memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fewvit.errors import FewvitError
from fewvit.heads import registry
from fewvit.heads.contract import Head, Shape
from fewvit.heads.registry import HeadSpec
from fewvit.models.fitter import Fitter
from fewvit.models.model import Model, blank_pixels, load_weights, untrained
from fewvit.settings import BACKBONE_SETTINGS, resolve
from fewvit.system.devices import choose_device
from fewvit.system.files import PathLike

DEFAULT_HEAD = "whitened"


def pair(
    model: Model | PathLike | None,
    heads: Sequence[str | type[Head]],
    options: Mapping[str, Any],
    device: str,
) -> tuple[Model, list[Fitter]]:
    """Return the model that embeds, and a fitter for each head or else for the default one."""
    target = choose_device(device)
    plugins = [registry.find(head) for head in heads]
    if model is not None and not isinstance(model, Model):
        model = Model.load(model, device=device)
    plugins = plugins or [registry.find(DEFAULT_HEAD) if model is None else model.spec.plugin()]
    theirs = {name for plugin in plugins for name in plugin.options()}
    settings, _ = plugins[0].separate({k: v for k, v in options.items() if k not in theirs})
    for name in settings:
        if model is not None:
            raise FewvitError(f"The model fixes {name}. Drop either that option or --model.")
        if name not in (*BACKBONE_SETTINGS, "seed"):
            raise FewvitError(f"Option {name} applies only to training.")
    owns = [p.separate({k: v for k, v in options.items() if k in p.options()})[1] for p in plugins]
    if model is None:
        if len(plugins) == 1:
            spec, suggested = HeadSpec.of(plugins[0], owns[0]), plugins[0].load().suggests
        else:  # Rivals share the plain class token.
            spec, suggested = HeadSpec.of(registry.find(DEFAULT_HEAD), {}), {}
        model = untrained(resolve(suggested, settings), spec)
    model = model.to(target).eval()
    return model, [_fitter(model, plugin, own) for plugin, own in zip(plugins, owns, strict=True)]


def _fitter(model: Model, plugin: registry.Plugin, options: dict[str, Any]) -> Fitter:
    if plugin.name == model.spec.name:
        spec = HeadSpec.of(plugin, model.spec.options | options)
        head = spec.create(model.labels, model.shape)
        load_weights(head, model.head.state_dict(), spec)
        return Fitter(spec, model.labels, model.shape, head)
    with torch.no_grad():
        shape = Shape(model(blank_pixels(model)).shape[1], model.shape.grid)
    spec = HeadSpec.of(plugin, options)
    return Fitter(spec, [], shape, spec.create([], shape))
