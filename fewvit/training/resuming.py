"""A run's head and settings, which on `--resume` must be those that it began with."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from fewvit.data.images import short
from fewvit.errors import FewvitError, listing
from fewvit.heads import registry
from fewvit.heads.contract import Head
from fewvit.models.model import Model
from fewvit.models.pairing import require_same_settings
from fewvit.settings import BACKBONE_SETTINGS, Settings, resolve
from fewvit.settings.recipes import Recipe, load_recipe
from fewvit.system.files import PathLike
from fewvit.training.checkpoint import Asked
from fewvit.training.photos import Photos

DEFAULT_HEAD = "protonet"
MAY_CHANGE = {"chunk"}  # It bounds memory, and leaves the update as it is.
FITTED_TO_DATA = {"ways", "queries", "split"}


def choose(
    head: str | type[Head] | None,
    recipe: PathLike | None,
    options: Mapping[str, Any],
    earlier: Asked | None,
    parent: Model | None = None,
) -> tuple[registry.HeadSpec, Settings]:
    """Lay flags over the recipe, over the head's suggestions or else the earlier settings.

    A `parent` model fixes the backbone's settings, and gives the head unless another is named.
    """
    given = load_recipe(recipe) if recipe else Recipe()
    from_recipe, head = registry.recipe_options(given, head), head or given.head
    if earlier and not head:
        plugin = registry.HeadSpec(**earlier.head).plugin()
    elif parent and not head:
        plugin = parent.spec.plugin()
    else:
        plugin = registry.find(head or DEFAULT_HEAD)
    recipe_settings, recipe_own = plugin.separate(from_recipe)
    flags, own = plugin.separate(options)
    if not earlier:
        fixed = _fixed_by(parent, recipe_settings | flags) if parent else {}
        settings = resolve(plugin.load().suggests, fixed, recipe_settings, flags)
        inherited = parent.spec.options if parent and parent.spec.name == plugin.name else {}
        return registry.HeadSpec.of(plugin, inherited | recipe_own | own), settings
    stored = dict(earlier.settings)
    budget = {"minutes": stored.pop("minutes")}  # One layer may not hold both kinds of budget.
    settings = resolve(stored, budget, recipe_settings, flags)
    spec = registry.HeadSpec.of(plugin, earlier.head["options"] | recipe_own | own)
    then = {"head": earlier.head["name"], **earlier.settings, **earlier.head["options"]}
    now = {"head": spec.name, **settings.to_json(), **spec.options}
    changed = [name for name in then if now.get(name) != then[name] and name not in MAY_CHANGE]
    if changed:
        raise cannot_resume(listing([f"{name} was {then[name]}" for name in changed]))
    return spec, settings


def _fixed_by(parent: Model, asked: Mapping[str, Any]) -> dict[str, Any]:
    require_same_settings(parent.settings, {k: asked[k] for k in BACKBONE_SETTINGS if k in asked})
    return {name: getattr(parent.settings, name) for name in BACKBONE_SETTINGS}


def asked_of(finished: Model) -> Asked:
    """A model from the first release kept no record of its data, and only its fitted settings."""
    if finished._asked:
        return Asked(**finished._asked)
    known = {k: v for k, v in finished.settings.to_json().items() if k not in FITTED_TO_DATA}
    return Asked(asdict(finished.spec), known, chosen=[], data="")


def require_same_photos(photos: Photos, earlier: Asked, finished: Model | None) -> None:
    if finished and not earlier.data:
        same = set(finished.trained_on) <= set(map(short, photos.hashes.values()))
    else:
        same = earlier.data == photos.identity
    if not same:
        raise cannot_resume("the images, labels or --val have changed")


def cannot_resume(reason: str) -> FewvitError:
    return FewvitError(f"Cannot resume: {reason}. To start again, give --force and not --resume.")
