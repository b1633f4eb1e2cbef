"""Where nothing trains, a head's option must still change the answers, or stop the command.

Heads do not declare what their options are for. So each option is tried: the head is made with
it and without it, and the two are compared.
"""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fewvit.errors import FewvitError
from fewvit.heads.calls import embed, load_weights, seeded
from fewvit.heads.contract import Head
from fewvit.heads.registry import HeadSpec
from fewvit.heads.slips import names_in
from fewvit.networks.model import Model

NOT_FITTING = {"__init__", "setup", "embed", "loss", "decode", "metrics", "regions"}
CLASSES, SHOTS = 4, 5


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
