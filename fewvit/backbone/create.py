"""Make a backbone from settings."""

from typing import Any

import torch

from fewvit.backbone import sources
from fewvit.backbone.base import Backbone, FeatureMap
from fewvit.backbone.vit import ViT, is_plain_vit
from fewvit.errors import log
from fewvit.settings import Settings


def create_backbone(settings: Settings) -> Backbone:
    """Return the backbone as training starts from it."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed)
        source = sources.fetch(settings)
        backbone = _wrap(source.network, source.architecture, settings)
        restart = settings.last_block == "random"
        if not isinstance(backbone, ViT) and (settings.depth or settings.stride or restart):
            log.warning(f"{settings.backbone} is no plain ViT: ignoring depth, stride, last_block.")
        elif isinstance(backbone, ViT) and restart:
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
