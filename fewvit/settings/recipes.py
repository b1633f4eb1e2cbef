"""Recipes: TOML files that bundle a head with its settings."""

import tomllib
from importlib import resources
from pathlib import Path
from typing import Any

from fewvit.errors import FewvitError, suggest


def recipe_files() -> dict[str, Path]:
    folder = Path(str(resources.files("fewvit_episodes"))) / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def read_recipe(recipe: str | Path) -> dict[str, Any]:
    """Return a recipe's keys: `description`, `head`, and any settings and head options."""
    built_in = recipe_files()
    path = built_in.get(str(recipe), Path(recipe))
    if not path.is_file():
        raise FewvitError(f"No recipe or file {str(recipe)!r}. {suggest(str(recipe), built_in)}")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise FewvitError(f"Cannot read the recipe {path}: {error}") from None
