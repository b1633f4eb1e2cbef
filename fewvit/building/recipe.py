"""What a build was asked for: flags, laid over a recipe."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from fewvit.errors import FewvitError, listing, log
from fewvit.files import PathLike
from fewvit.heads import registry
from fewvit.heads.contract import Head
from fewvit.images.views import VIEWS
from fewvit.options import coerce
from fewvit.recipes import Recipe, load_recipe
from fewvit.settings import TRAINING_SETTINGS, Settings
from fewvit.training.tuner import TUNING_SETTINGS, TuneOptions


@dataclass(frozen=True)
class Choices:
    head: str | type[Head] | None
    options: dict[str, Any]  # Backbone settings, and the head's own.
    extra_views: int = 0
    names: bool = False
    tune: TuneOptions | None = None
    may_idle: Collection[str] = ()  # Under --tune a recipe may be episode-train's, with its loss.
    tune_backbone: str | None = None  # Even without --tune, since a rebuild may ask for that.


def choose(
    recipe: PathLike | None,
    head: str | type[Head] | None,
    names: bool,
    flags: Mapping[str, Any],
    tune: bool = False,
) -> Choices:
    given = Recipe() if recipe is None else load_recipe(recipe)
    tune = coerce("tune", tune, bool)
    options = _usable(given, head, tune, recipe) | given.for_index | dict(flags)
    views = coerce("extra_views", options.pop("extra_views", 0), int)
    if not 0 <= views <= len(VIEWS):
        raise FewvitError(f"Option extra_views must be from 0 to {len(VIEWS)}, not {views}.")
    in_recipe = coerce("names", options.pop("names", False), bool)
    names = coerce("names", names, bool) or in_recipe
    backbone = coerce("tune_backbone", options.pop("tune_backbone", None), str | None)
    if not tune:
        for name in flags.keys() & {"minutes", "tune_backbone"}:
            raise FewvitError(f"Option {name} applies only to training. Add --tune, or drop it.")
        return Choices(head or given.head, options, views, names, tune_backbone=backbone)
    for name in sorted(options.keys() & TRAINING_SETTINGS - TUNING_SETTINGS):
        raise FewvitError(f"Option {name} applies only to episode-train, and not to --tune.")
    chosen = {name: options.pop(name) for name in sorted(options.keys() & TUNING_SETTINGS)}
    if Settings.parse(chosen).minutes is None:  # A bad value stops here, before any work.
        chosen.pop("minutes", None)
    tuning, from_recipe = TuneOptions(chosen, backbone), given.options.keys() - flags.keys()
    return Choices(head or given.head, options, views, names, tuning, from_recipe, backbone)


def _usable(
    given: Recipe, head: str | type[Head] | None, tune: bool, name: PathLike | None
) -> dict[str, Any]:
    options = registry.recipe_options(given, head)
    if not tune and (training := sorted(options.keys() & TRAINING_SETTINGS)):
        raise FewvitError(
            f"The recipe {name} sets {listing(training, 3)}, which only training reads. Add "
            "--tune, or give it to episode-train and build with that --model."
        )
    if idle := sorted(options.keys() & TRAINING_SETTINGS - TUNING_SETTINGS):
        log.warning(f"Ignoring {listing(idle)} of the recipe {name}: --tune draws no episodes.")
    return {key: value for key, value in options.items() if key not in idle}
