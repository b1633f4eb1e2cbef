"""Backbones and models in torch. Only this package knows timm."""
