"""Recipes: TOML files that bundle a head with its settings."""

import os
import tomllib
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

from fewvit.errors import FewvitError, cause_of, suggest
from fewvit.files import PathLike, read_up_to

INDEX_KEYS = ("extra_views", "names", "tune_backbone")  # Only `index build` reads these.


@dataclass(frozen=True)
class Recipe:
    head: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # Settings, and that head's options.
    for_index: dict[str, Any] = field(default_factory=dict)


def recipe_files() -> dict[str, Path]:
    folder = Path(str(resources.files("fewvit_episodes"))) / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def read_recipe(recipe: PathLike) -> dict[str, Any]:
    """Return a recipe's keys: `description`, `head`, and any settings and head options."""
    built_in = recipe_files()
    path = built_in.get(str(recipe), Path(recipe))
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a long name)
        raise FewvitError(f"No recipe or file {str(recipe)!r}. {suggest(str(recipe), built_in)}")
    try:
        return tomllib.loads(read_up_to(path, megabytes=1).decode("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise FewvitError(f"Cannot read the recipe {path}: {cause_of(error)}") from None


def load_recipe(recipe: PathLike) -> Recipe:
    keys = read_recipe(recipe)
    keys.pop("description", None)
    if not isinstance(head := keys.pop("head", None), str | None):
        raise FewvitError(f"In the recipe {recipe}, head must be a name in quotes, not {head!r}.")
    for_index = {key: keys.pop(key) for key in INDEX_KEYS if key in keys}
    return Recipe(head, keys, for_index)
