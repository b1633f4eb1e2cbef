"""Recipes: TOML files that bundle a head with its settings."""

import os
import tomllib
from importlib import resources
from pathlib import Path
from typing import Any

from fewvit.errors import FewvitError, cause_of, suggest
from fewvit.files import PathLike, read_up_to

# Only `index build` reads these.
INDEX_KEYS = ("extra_views", "names", "second_backbone", "second_weight", "tune_backbone")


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
