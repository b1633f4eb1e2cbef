"""Settings, the recipes that bundle them, and the types of options."""

from fewvit.settings.fields import (
    BACKBONE_SETTINGS,
    SCRATCH_BACKBONES,
    SETTING_NAMES,
    Settings,
    resolve,
)
from fewvit.settings.recipes import read_recipe, recipe_files

__all__ = [
    "BACKBONE_SETTINGS",
    "SCRATCH_BACKBONES",
    "SETTING_NAMES",
    "Settings",
    "read_recipe",
    "recipe_files",
    "resolve",
]
