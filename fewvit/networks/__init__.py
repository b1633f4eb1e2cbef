"""Backbones and models in torch. Only this package knows timm."""

from fewvit.errors import require_torch

require_torch()
