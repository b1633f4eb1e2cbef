"""Make a backbone from settings."""

from collections.abc import Collection
from typing import Any

import torch

from fewvit.backbone import sources
from fewvit.backbone.base import Backbone, FeatureMap
from fewvit.backbone.vit import ViT, is_plain_vit
from fewvit.errors import FewvitError, listing, log
from fewvit.settings import SCRATCH_BACKBONES, Settings

VIT_SETTINGS = ("depth", "stride", "last_block")


def create_backbone(settings: Settings, chosen: Collection[str] = ()) -> Backbone:
    """Return the backbone as training starts from it. The `chosen` settings must apply to it."""
    if settings.backbone not in SCRATCH_BACKBONES:
        _refuse({"width", "patch"}, chosen, f"shapes a scratch ViT, not {settings.backbone}")
    restart = settings.last_block == "random"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed)
        source = sources.fetch(settings)
        backbone = _wrap(source.network, source.architecture, settings)
        if not isinstance(backbone, ViT):
            _leave_out_vit_settings(settings, chosen)
        elif restart:
            backbone.restart_last_block()
    if source.pinned and not restart:
        backbone.pin(source.pinned)
    return backbone


def empty_backbone(settings: Settings, architecture: dict[str, Any]) -> Backbone:
    """Return a backbone to load saved weights into. Nothing is downloaded."""
    with torch.random.fork_rng(devices=[]):
        return _wrap(sources.assemble(architecture), architecture, settings)


def _wrap(network: Any, architecture: dict[str, Any], settings: Settings) -> Backbone:
    if is_plain_vit(network):
        return ViT(network, architecture, settings).eval()
    return FeatureMap(network, architecture, settings.size).eval()


def _leave_out_vit_settings(settings: Settings, chosen: Collection[str]) -> None:
    """A recipe or a head may suggest them for any backbone, so those get only a warning."""
    usual = Settings()
    idle = {name for name in VIT_SETTINGS if getattr(settings, name) != getattr(usual, name)}
    _refuse(idle, chosen, f"needs a plain ViT, which {settings.backbone} is not")
    if idle:
        log.warning(f"{settings.backbone} is not a plain ViT: ignoring {listing(sorted(idle))}.")


def _refuse(idle: set[str], chosen: Collection[str], why: str) -> None:
    if both := sorted(idle.intersection(chosen)):
        raise FewvitError(f"Option {both[0]} {why}. Drop it, or choose another --backbone.")
