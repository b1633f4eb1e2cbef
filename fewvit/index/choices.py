"""What a build was asked for: flags, laid over a recipe."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fewvit.data.views import VIEWS
from fewvit.errors import FewvitError, listing
from fewvit.heads import registry
from fewvit.heads.contract import Head
from fewvit.settings.fields import TRAINING_SETTINGS
from fewvit.settings.options import coerce
from fewvit.settings.recipes import Recipe, load_recipe
from fewvit.system.files import PathLike


@dataclass(frozen=True)
class Choices:
    head: str | type[Head] | None
    options: dict[str, Any]  # Backbone settings, and the head's own.
    extra_views: int = 0
    names: bool = False


def choose(
    recipe: PathLike | None, head: str | type[Head] | None, names: bool, flags: Mapping[str, Any]
) -> Choices:
    given = Recipe() if recipe is None else load_recipe(recipe)
    if training := sorted(given.options.keys() & TRAINING_SETTINGS):
        raise FewvitError(
            f"The recipe {recipe} sets {listing(training, 3)}, which only training reads. Give it "
            "to episode-train, and build with that --model."
        )
    options = registry.recipe_options(given, head) | given.for_index | dict(flags)
    views = coerce("extra_views", options.pop("extra_views", 0), int)
    if not 0 <= views <= len(VIEWS):
        raise FewvitError(f"Option extra_views must be from 0 to {len(VIEWS)}, not {views}.")
    in_recipe = coerce("names", options.pop("names", False), bool)
    return Choices(head or given.head, options, views, coerce("names", names, bool) or in_recipe)
