"""The model that a rebuild uses: the one that was asked for, or else the index's own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from fewvit.building.recipe import Choices, choose
from fewvit.building.recogniser import Parts, Prepared, equip, load_parts
from fewvit.datasets.examples import Example
from fewvit.encoders.precision import UNTRIED, Compiled
from fewvit.errors import FewvitError, listing, log
from fewvit.files import PathLike
from fewvit.gallery.fitting import stored_fitter
from fewvit.gallery.naming import find_text_tower
from fewvit.heads import registry
from fewvit.heads.contract import Head
from fewvit.heads.fitter import Fitter
from fewvit.networks.devices import choose_device
from fewvit.networks.model import Model, unpack, without_branch
from fewvit.networks.pairing import pair
from fewvit.settings import BACKBONE_SETTINGS
from fewvit.store.connection import reading
from fewvit.store.manifest import Build, Manifest
from fewvit.store.networks import read_exposure
from fewvit.training.tuner import TuneOptions


@dataclass(frozen=True)
class Request:
    """The arguments of `Index.rebuild`. None means as it was."""

    recipe: PathLike | None
    model: Model | PathLike | None
    head: str | type[Head] | None
    names: bool | None
    tune: bool
    precision: str | None
    options: dict[str, Any]
    device: str


class Remodelled(NamedTuple):
    prepared: Prepared
    tune: TuneOptions | None  # What is still to do.
    precision: str


def remodel(
    path: Path, request: Request, examples: Sequence[Example], descriptions: Mapping[str, str]
) -> Remodelled:
    with reading(path) as reader:
        manifest = reader.manifest
    build = manifest.build
    precision = request.precision or (build.precision if build.reason == "requested" else "auto")
    is_new = request.recipe or request.model is not None or "backbone" in request.options
    choices, parts = (_another if is_new else _its_own)(path, manifest, request)
    prepared = equip(parts, examples, choices, precision, descriptions=descriptions)
    if not is_new and not choices.tune:
        with reading(path) as reader:
            prepared.tuning, prepared.trials = manifest.tuning, read_exposure(reader).trials
    return Remodelled(prepared, choices.tune, precision)


def _another(path: Path, manifest: Manifest, request: Request) -> tuple[Choices, Parts]:
    choices = choose(
        request.recipe, request.head, bool(request.names), request.options, request.tune
    )
    parts = load_parts(request.model, choices, request.device)
    if manifest.build.text_tower and request.names is None and not parts.text_tower:
        try:
            parts = parts._replace(text_tower=find_text_tower(parts.model))
        except FewvitError:
            log.warning("The new model cannot read class names, so --names does not carry over.")
    if manifest.tuning and manifest.tuning.photos and not choices.tune:
        log.warning(f"The tuning of {path} does not carry over. Add --tune to tune the new model.")
    return choices, parts


def _its_own(path: Path, manifest: Manifest, request: Request) -> tuple[Choices, Parts]:
    """A tuning starts again from the untuned weights. Without one, tuned weights stay."""
    build = manifest.build
    if settings := sorted(request.options.keys() & BACKBONE_SETTINGS):
        raise FewvitError(
            f"The index's own model fixes {listing(settings)}. Give --backbone or --recipe too."
        )
    choices = choose(None, request.head, False, _options_of(build, request), request.tune)
    choices = replace(choices, tune_backbone=choices.tune_backbone or build.tune_backbone)
    plugin = registry.find(request.head) if request.head else None  # It may supply the code.
    with reading(path) as reader:
        described, weights = reader.description("model"), reader.blob("weights")
        make_fitter, compiled = stored_fitter(reader), None
        loses_branch = choices.tune and described.get("branch")
        if not request.precision and not loses_branch and build.reason != UNTRIED:
            compiled = Compiled(reader.blob("graph"), build.precision, build.reason)
    model = unpack(described, weights).to(choose_device(request.device))
    model = without_branch(model) if choices.tune else model
    if plugin and plugin.name != build.head:
        paired, fitter, *_ = load_parts(model, choices, request.device)
        if paired is not model:  # The head embeds in its own way.
            model, compiled = paired, None
    else:
        fitter = _with_options(model, make_fitter(), choices.options, request.device)
    tower = None if request.names is False else build.text_tower
    if request.names and not tower:
        tower = find_text_tower(model)
    return choices, Parts(model, fitter, tower, compiled)


def _options_of(build: Build, request: Request) -> dict[str, Any]:
    before: dict[str, Any] = {"extra_views": build.extra_views}
    if request.tune:
        before["tune_backbone"] = build.tune_backbone
    return before | request.options


def _with_options(model: Model, fitter: Fitter, options: dict[str, Any], device: str) -> Fitter:
    if not options:
        return fitter
    return pair(model, fitter.spec.name, fitter.spec.options | options, device)[1]
