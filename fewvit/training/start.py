"""Where a run starts: its head and settings, which `--resume` must keep, and its first model."""

import copy
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from fewvit.errors import FewvitError, listing, log
from fewvit.files import PathLike
from fewvit.heads import registry
from fewvit.heads.calls import load_weights, overrides
from fewvit.heads.registry import HeadLike, HeadSpec
from fewvit.images.decoding import short
from fewvit.networks.model import Model, untrained
from fewvit.networks.pairing import require_same_settings
from fewvit.settings import BACKBONE_SETTINGS, Settings, resolve
from fewvit.training.checkpoint import Asked
from fewvit.training.photos import Photos

DEFAULT_HEAD = "protonet"
MAY_CHANGE = {"chunk"}  # It bounds memory, and leaves the update as it is.
FITTED_TO_DATA = {"ways", "queries", "split"}


def choose(
    head: HeadLike,
    recipe: PathLike | None,
    options: Mapping[str, Any],
    earlier: Asked | None,
    parent: Model | None = None,
) -> tuple[registry.HeadSpec, Settings]:
    """Lay flags over the recipe, over the head's suggestions or else the earlier settings.

    A `parent` model fixes the backbone's settings, and gives the head unless another is named.
    """
    head, from_recipe, *_ = registry.load_recipe(recipe, head)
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
    if finished.asked:
        return Asked(**finished.asked)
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


def open_parent(model: Model | PathLike | None) -> Model | None:
    """Return a copy of the model that `--model` names, for training to change."""
    if model is None:
        return None
    return copy.deepcopy(model) if isinstance(model, Model) else Model.load(model, device="cpu")


def starting_model(
    settings: Settings,
    spec: HeadSpec,
    labels: Iterable[str],
    chosen: Collection[str],
    parent: Model | None,
) -> Model:
    if parent is None:
        return untrained(settings, spec, labels, chosen)
    model = Model(settings, spec, sorted(set(labels)), parent.backbone)
    model.trained_on = parent.trained_on
    model.earlier_labels = sorted({*parent.labels, *parent.earlier_labels} - {*model.labels})
    if spec.name == parent.spec.name and not _took_head_weights(model, parent):
        log.warning("The model's head was made for other labels or options, so it starts afresh.")
    if parent.spec.name != spec.name and not parent.embeds_class_token(parent.head):
        log.warning(
            f"The model's head {parent.spec.name} embeds in its own way, and {spec.name} takes "
            "only the backbone. So this run may start far below the model's accuracy."
        )
    return model


def _took_head_weights(model: Model, parent: Model) -> bool:
    """A head with classes of its own has a weight for each, which other labels cannot take over."""
    if model.labels == parent.labels or not overrides(model.head, "decode"):
        with suppress(FewvitError):
            head = copy.deepcopy(model.head)
            load_weights(head, parent.head.state_dict(), model.spec)
            model.head = head
            return True
    return False
