"""`--model M --head H`: M embeds, and H fits the memory.

Nothing trains here, so a head's option must change the answers, or stop the command. Heads do not
declare what their options are for, so each is tried: the head is made with it and without it.
"""

import inspect
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fewvit.encoders.checkpoint import Checkpoint
from fewvit.errors import FewvitError
from fewvit.files import PathLike
from fewvit.heads import registry
from fewvit.heads.calls import embed, is_layer, load_weights, overrides, seeded
from fewvit.heads.contract import Head
from fewvit.heads.declarations import mistakes_in, names_in
from fewvit.heads.records import Shape
from fewvit.heads.registry import HeadLike, HeadSpec
from fewvit.heads.scoring import TorchFitter
from fewvit.networks.devices import choose_device
from fewvit.networks.model import Model, untrained
from fewvit.settings import TRAINING_SETTINGS, Settings, resolve
from fewvit.tensors import pack_tensors

DEFAULT_HEAD = "whitened"
NOT_FITTING = {"__init__", "setup", "embed", "loss", "decode", "metrics", "regions"}
CLASSES, SHOTS = 4, 5


def pair(
    model: Model | PathLike | None,
    head: HeadLike,
    options: Mapping[str, Any],
    device: str,
    may_idle: Collection[str] = (),
    seed: int = 0,
    joined: int = 0,
) -> tuple[Model, TorchFitter]:
    """Return the model that embeds, and the head that fits: by default the model's own.

    Options that change no answer stop it, unless they `may_idle`. `seed` starts any new weights.
    Other encoders have `joined` so many values to each embedding.
    """
    target, plugin = choose_device(device), registry.find(head) if head else None
    if model is not None and not isinstance(model, Model):
        model = Model.load(model, device=device)
    plugin = plugin or (registry.find(DEFAULT_HEAD) if model is None else model.spec.plugin())
    settings, own = plugin.separate(options)
    for name in sorted(settings.keys() & TRAINING_SETTINGS):
        raise FewvitError(f"Option {name} applies only to training.")
    spec, head_embeds = HeadSpec.of(plugin, own), True
    if model is None:
        resolved = resolve(plugin.load().suggests, {"seed": seed}, settings)
        model = untrained(resolved, spec, chosen=settings)
    else:
        require_same_settings(model.settings, settings)
        head_embeds = plugin.name != model.spec.name and _needs_its_embedding(spec, model.shape)
        if head_embeds:
            model = model.with_head(spec, spec.create(model.labels, model.shape, seed))
    model = model.to(target).eval()
    # The model's own head fits with its trained weights, and any other starts afresh.
    is_own = plugin.name == model.spec.name
    trained = is_own and not head_embeds
    usual = model.spec.full_options() if trained else {}
    excused = {name: value for name, value in own.items() if name in may_idle and head_embeds}
    spec = HeadSpec.of(plugin, usual | own)
    require_effects(model, HeadSpec.of(plugin, usual | excused), spec, trained, head_embeds)
    labels, shape = model.labels, model.shape
    if not is_own:
        labels, shape = [], Shape(len(model.blank_vector()) + joined, shape.grid)
    fitting = spec.create(labels, shape, seed)
    if is_own:
        load_weights(fitting, model.head.state_dict(), spec)
    fitter = TorchFitter(spec, labels, shape, pack_tensors(fitting.state_dict()))
    fitter.head = fitting
    return model, fitter


def require_same_settings(fixed: Settings, asked: Mapping[str, Any]) -> None:
    wanted = Settings.parse(asked)
    for name in asked:
        if getattr(wanted, name) != getattr(fixed, name):
            raise FewvitError(
                f"The model fixes {name} at {getattr(fixed, name)}. Drop --model, or else the "
                "option or recipe that sets it."
            )


def _needs_its_embedding(spec: HeadSpec, shape: Shape) -> bool:
    """A memory's rule suits any vector, but a head's own `score` reads what its `embed` wrote."""
    return overrides(spec.plugin().load(), "embed") and overrides(spec.create([], shape), "score")


def doubts_about(model: Model, fitter: TorchFitter, seed: int = 0) -> Iterator[str]:
    """Yield what a user should know before trusting a pair that was made with this `seed`."""
    head, name = fitter.head, fitter.spec.name
    yield from (f"In the head {name}, {mistake}" for mistake in mistakes_in(head))
    if any(_has_untrained_layers(fitter, start) for start in {model.settings.seed, seed}):
        yield (
            f"The head {name} has layers that were never trained. Train it with `fewvit "
            "episode-train`, and give that --model."
        )
    has_other_embed = name != model.spec.name and overrides(head, "embed")
    if has_other_embed and _embeds_otherwise(model, fitter.spec):
        yield f"The model embeds, so the head {name} only fits, and its own `embed` is not used."


def _has_untrained_layers(fitter: TorchFitter, seed: int) -> bool:
    fresh = fitter.spec.create(fitter.labels, fitter.shape, seed)
    pairs = zip(fitter.head.parameters(), fresh.parameters(), strict=True)
    same = [torch.equal(mine, new) for mine, new in pairs if is_layer(mine)]
    return bool(same) and all(same)


def _embeds_otherwise(model: Model, spec: HeadSpec) -> bool:
    try:
        return not model.embeds_class_token(spec.create([], model.shape).to(model.device))
    except FewvitError:  # It cannot even read this backbone.
        return True


@torch.no_grad()
def require_effects(
    model: Model, usual: HeadSpec, asked: HeadSpec, trained: bool, head_embeds: bool
) -> None:
    """Check each option in which `asked` differs from `usual`.

    A `trained` head takes the model's weights. Unless `head_embeds`, it only fits.
    """

    def make(spec: HeadSpec, option: str) -> Head:
        head = spec.create(model.labels if trained else [], model.shape)
        if trained:
            try:
                load_weights(head, model.head.state_dict(), spec)
            except FewvitError:
                raise _idle(option, "changes the layers that the model trained") from None
        return head.to(model.device)

    for option, value in usual.options.items():
        if asked.options[option] == value:
            continue
        given = make(asked, option)
        without = make(replace(asked, options=asked.options | {option: value}), option)
        embedding = _embedding(model, given)
        if not torch.equal(embedding, _embedding(model, without)):
            if head_embeds:
                continue
            raise _idle(option, "changes how the head embeds, and here it only fits")
        # On the CPU, where an index fits. A GPU's sums differ from one run to the next.
        if not _fits_otherwise(given.cpu(), without.cpu(), embedding.shape[1]):
            raise _idle(option, "applies only to training")


def _idle(option: str, why: str) -> FewvitError:
    return FewvitError(
        f"Option {option} {why}. Drop it or the recipe that sets it, or give it to episode-train."
    )


def _embedding(model: Model, head: Head) -> Tensor:
    blank = model.blank_pixels()
    pixels = torch.randint(256, blank.shape, generator=torch.Generator().manual_seed(0))
    with seeded(0):
        return embed(head, model.backbone(pixels.to(blank)), len(blank))


def _fits_otherwise(given: Head, without: Head, width: int) -> bool:
    """A made-up support may not show the difference, so it also counts if `fit` could read it."""
    generator = torch.Generator().manual_seed(0)
    support = torch.randn(CLASSES * SHOTS, width, generator=generator)
    try:
        if not torch.equal(_logits(given, support), _logits(without, support)):
            return True
    except Exception:  # The head may need more images. The real fit will tell.
        return True
    with suppress(Exception):  # A head need not be differentiable.
        if not torch.equal(_gradient(given, support), _gradient(without, support)):
            return False  # It changes only what training would learn.
    return any(
        _shown(given, name) != _shown(without, name) for name in _names_read_in_fitting(given)
    )


def _logits(head: Head, support: Tensor) -> Tensor:
    labels = torch.arange(CLASSES).repeat(SHOTS)
    with seeded(0):
        return head.score(head.fit(support.clone(), labels), support.clone())


@torch.enable_grad()
def _gradient(head: Head, support: Tensor) -> Tensor:
    support = support.clone().requires_grad_()
    return torch.autograd.grad(_logits(head, support).square().sum(), support)[0].nan_to_num()


def _shown(head: Head, name: str) -> str:
    value: Any = getattr(head, name, None)
    return "" if inspect.ismethod(value) else repr(value)


def _names_read_in_fitting(head: Head) -> Iterator[str]:
    """Yield the names in `fit` and `score`, and in every method that could be their helper."""
    for kind in type(head).__mro__:
        for name, member in vars(kind).items() if issubclass(kind, Head) else ():
            if name not in NOT_FITTING:
                yield from names_in(member)


def text_tower_of(model: Model, known: str | None = None) -> str:
    """Return where the model's text tower is, in a form that holds from any folder."""
    name = known or model.settings.backbone
    if not known:
        checkpoint = Checkpoint.named(name, model.encoder().revision)
        if checkpoint is None or not checkpoint.has_text_tower():
            raise FewvitError(
                f"--names needs a backbone with a text tower, and {name} has none. Use --recipe "
                "accurate with no other --backbone or --model, or drop --names."
            )
        name = name if checkpoint.revision else str(Path(name).absolute())
    if not model.begins_with_pooled_output():
        raise FewvitError(
            f"--names compares words with the backbone's pooled output, and the head "
            f"{model.spec.name} embeds something else here. Choose another head, or drop --names."
        )
    return name
