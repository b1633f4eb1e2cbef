"""The optimiser and its schedule."""

import math

import torch

from fewvit.models.model import Model, device_of
from fewvit.settings import Settings


def make_optimizer(model: Model) -> torch.optim.Optimizer:
    settings = model.settings
    groups = []
    for part, peak in ((model.backbone, settings.lr), (model.head, settings.head_lr)):
        for decays in (True, False):
            chosen = [p for p in part.parameters() if p.requires_grad and (p.ndim > 1) == decays]
            if chosen:
                decay = settings.weight_decay * decays
                groups.append({"params": chosen, "lr": peak, "peak": peak, "weight_decay": decay})
    fused = device_of(model).type != "mps"
    if settings.optimizer == "sgd":
        return _with_momentum_at_zero(
            torch.optim.SGD(groups, momentum=settings.momentum, fused=fused)
        )
    return torch.optim.AdamW(groups, betas=(settings.momentum, 0.999), fused=fused)


def _with_momentum_at_zero(optimizer: torch.optim.SGD) -> torch.optim.SGD:
    """Fused SGD leaves its first step to fill the buffers, and a gradient scaler may skip that."""
    for group in optimizer.param_groups:
        for weight in group["params"] if group["momentum"] else []:
            optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return optimizer


def rate_at(progress: float, settings: Settings) -> float:
    """Return the share of the peak rate: linear warm-up, then cosine decay to zero."""
    if progress < settings.warmup:
        return progress / settings.warmup
    return (1 + math.cos(math.pi * (progress - settings.warmup) / (1 - settings.warmup + 1e-9))) / 2
