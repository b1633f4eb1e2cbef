"""What a build is to make: flags, laid over a recipe or over what an index already has."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fewvit.calibration.folds import Trial
from fewvit.datasets.examples import Dataset
from fewvit.encoders.encoder import TUNED, Encoder
from fewvit.errors import FewvitError, listing, log, suggest
from fewvit.files import PathLike
from fewvit.heads import registry
from fewvit.heads.registry import HeadLike, HeadSpec
from fewvit.images.views import ANY_ANGLE_VIEWS, USUAL_VIEWS
from fewvit.networks.model import Model, unpack
from fewvit.options import coerce
from fewvit.settings import BACKBONE_SETTINGS, TRAINING_SETTINGS, Settings
from fewvit.store.connection import reading
from fewvit.store.manifest import FINDER_STEPS, Tuning
from fewvit.store.memories import read_exposure
from fewvit.training.tuner import TUNING_SETTINGS

DEFAULT_RECIPE, FOR_ONE_CLASS = "accurate", "inspect"
PRECISIONS = ("auto", "fp32", "bf16", "int8")
SECOND_WEIGHT = 0.25
FEWEST_STEPS = 30


@dataclass(frozen=True)
class Recipe:
    model: Model | PathLike | None = None
    head: HeadLike = None
    options: Mapping[str, Any] = field(default_factory=dict)  # Backbone settings, and the head's.
    may_idle: Collection[str] = ()  # Under --tune a recipe may be episode-train's, with its loss.
    second_backbone: str | None = None
    second_weight: float = SECOND_WEIGHT  # Its vector's length, as a share of the main one's.
    extra_views: int = 0
    names: bool | None = False  # None means if the model can read them.
    tune: Mapping[str, Any] | None = None  # The training settings that were chosen for it.
    tune_backbone: str | None = None  # Even without --tune, since a rebuild may ask for that.
    inspect: bool = False
    detect: bool = True
    finder_steps: int = FINDER_STEPS
    precision: str = "auto"
    device: str = "auto"
    # What a rebuild carries over.
    others: Mapping[Encoder, Model] = field(default_factory=dict)
    text_tower: str | None = None
    tuning: Tuning | None = None
    trials: Sequence[Trial] = ()


def recipe_for(
    dataset: Dataset, pile: Dataset, head: HeadLike, flags: Mapping[str, Any]
) -> str | None:
    """With one class there is nothing to name, unless it is to be found or more are to come."""
    asks_to_name = head or pile.examples or flags["names"] or flags["tune"] or "inspect" in flags
    if asks_to_name or (dataset.has_boxes and flags["detect"]):
        return None
    return FOR_ONE_CLASS if len({example.label for example in dataset.examples}) == 1 else None


def resolve(
    recipe: PathLike | None = None,
    model: Model | PathLike | None = None,
    head: HeadLike = None,
    precision: str = "auto",
    device: str = "auto",
    **flags: Any,
) -> Recipe:
    """Take the arguments of `Index.build`. Whoever names a network gets that one alone."""
    if precision not in PRECISIONS:
        raise FewvitError(f"Unknown precision {precision!r}. {suggest(precision, PRECISIONS)}")
    names_network = model is not None or "backbone" in flags
    recipe = recipe or (None if names_network else DEFAULT_RECIPE)
    given, tune = registry.load_recipe(recipe, head), coerce("tune", flags.pop("tune", 0), bool)
    if names_network or given.has_other_head:
        given.for_index.pop("second_backbone", None)
    if flags.get("minutes", 0) is None:
        del flags["minutes"]
    names, any_angle = (coerce(k, flags.pop(k, False), bool) for k in ("names", "any_angle"))
    options = _usable(given.options, tune, recipe) | given.for_index | flags

    def take(name: str, kind: Any) -> Any:
        return coerce(name, options.pop(name, getattr(Recipe, name)), kind)

    if not 0 <= (views := take("extra_views", int)) <= USUAL_VIEWS:
        raise FewvitError(f"Option extra_views must be from 0 to {USUAL_VIEWS}, not {views}.")
    if coerce("any_angle", options.pop("any_angle", False), bool) or any_angle:
        if "extra_views" in flags and views < USUAL_VIEWS:
            raise FewvitError("--any-angle takes all the extra views. Drop it, or -o extra_views.")
        views = ANY_ANGLE_VIEWS
    if (finder_steps := take("finder_steps", int)) < FEWEST_STEPS:
        raise FewvitError(f"Option finder_steps must be at least {FEWEST_STEPS}.")
    second, weight = take("second_backbone", str | None), take("second_weight", float)
    if weight <= 0 or ("second_weight" in flags and not second):
        raise FewvitError("Option second_weight must be above 0, and needs a second_backbone.")
    names, inspect = take("names", bool) or names, take("inspect", bool)
    if names and inspect:
        raise FewvitError("An index that inspects goes by photos alone. Drop --names.")
    return Recipe(
        model,
        given.head,
        second_backbone=second,
        second_weight=weight,
        extra_views=views,
        names=names,
        inspect=inspect,
        tune_backbone=take("tune_backbone", str | None),
        detect=take("detect", bool),
        finder_steps=finder_steps,
        tune=_take_tuning(options, flags, tune),
        options=options,
        may_idle=given.options.keys() - flags.keys() if tune else (),
        precision=precision,
        device=device,
    )


def resolve_for(path: Path, names: bool | None, precision: str | None, **asked: Any) -> Recipe:
    """Take the arguments of `Index.rebuild`, where None means as it was."""
    with reading(path) as reader:
        manifest, build = reader.manifest, reader.manifest.build
        trials = read_exposure(reader).trials
        saved = {encoder: reader.saved(encoder.name) for encoder in build.encoders}
        own, main = HeadSpec(**reader.description("head")["spec"]), build.encoders[0]
    asked["precision"] = precision or (main.precision if main.reason == "requested" else "auto")
    asked["detect"] = build.detect if asked["detect"] is None else asked["detect"]
    if asked["any_angle"] is None:
        asked["any_angle"] = build.any_angle
    if not asked["recipe"]:
        asked.setdefault("inspect", bool(build.inspector))
    if asked["recipe"] or asked["model"] is not None or "backbone" in asked:
        new = resolve(names=bool(names), **asked)
        if TUNED in build.columns and new.tune is None:
            log.warning("The tuning does not carry over. Add --tune to tune the new model.")
        if build.inspector and not new.inspect and "inspect" not in asked:
            log.warning(
                "With this recipe, the index no longer inspects. To go on, add -o inspect=true."
            )
        inherits = build.text_tower and names is None and not (new.names or new.inspect)
        return replace(new, names=None) if inherits else new
    if fixed := sorted(asked.keys() & {*BACKBONE_SETTINGS, "second_backbone", "second_weight"}):
        raise FewvitError(
            f"The index's own model fixes {listing(fixed)}. Give --backbone or --recipe too."
        )
    plugin = registry.find(asked["head"]) if asked["head"] else own.plugin()
    before: dict[str, Any] = {
        "extra_views": USUAL_VIEWS if asked["any_angle"] else min(build.extra_views, USUAL_VIEWS),
        "finder_steps": build.finder_steps,
        **(own.options if plugin.name == own.name else {}),
    }
    # A tuning starts again from the untuned weights. Without one, tuned weights stay.
    models = {e: unpack(saved[e]) for e in saved if not (asked["tune"] and e.name == TUNED)}
    asked["model"], asked["head"] = models.pop(main), plugin.name
    names = bool(build.text_tower) if names is None else names
    recipe = resolve(**before | asked, names=names)
    return replace(
        recipe,
        tune_backbone=(recipe if "tune_backbone" in asked else build).tune_backbone,
        others=models,
        text_tower=build.text_tower,
        tuning=manifest.tuning,
        trials=() if asked["tune"] else trials,
    )


def _usable(options: dict[str, Any], tune: bool, recipe: PathLike | None) -> dict[str, Any]:
    if not tune and (training := sorted(options.keys() & TRAINING_SETTINGS)):
        raise FewvitError(
            f"The recipe {recipe} sets {listing(training, 3)}, which only training reads. Add "
            "--tune, or give it to episode-train and build with that --model."
        )
    if idle := sorted(options.keys() & TRAINING_SETTINGS - TUNING_SETTINGS):
        log.warning(f"Ignoring {listing(idle)} of the recipe {recipe}: --tune draws no episodes.")
    return {key: value for key, value in options.items() if key not in idle}


def _take_tuning(
    options: dict[str, Any], flags: Collection[str], tune: bool
) -> dict[str, Any] | None:
    """Take the training settings out of the options."""
    if not tune:
        for name in {"minutes", "tune_backbone"}.intersection(flags):
            raise FewvitError(f"Option {name} applies only to training. Add --tune, or drop it.")
        return None
    for name in sorted(options.keys() & TRAINING_SETTINGS - TUNING_SETTINGS):
        raise FewvitError(f"Option {name} applies only to episode-train, and not to --tune.")
    chosen = {name: options.pop(name) for name in sorted(options.keys() & TUNING_SETTINGS)}
    if Settings.parse(chosen).minutes is None:  # A bad value stops here, before any work.
        chosen.pop("minutes", None)
    return chosen
