"""Mistakes in how a head is declared, which Python and torch pass over in silence."""

import difflib
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

from torch import Tensor, nn

from fewvit.heads.calls import overrides
from fewvit.heads.contract import Head

CONTRACT = [name for name in vars(Head) if not name.startswith("_")]
ALIKE = 0.7  # By difflib's ratio.


def mistakes_in(head: Head) -> Iterator[str]:
    kinds = type(head).__mro__[: type(head).__mro__.index(Head)]
    own = {name: member for kind in kinds for name, member in vars(kind).items()}
    used = {name for member in own.values() for name in names_in(member)}
    left = [name for name in CONTRACT if name not in own]
    for name in sorted(own.keys() - used - set(CONTRACT)):
        if not name.startswith("_") and (close := difflib.get_close_matches(name, left, 1, ALIKE)):
            yield f"nothing uses `{name}`; is it meant to be `{close[0]}`?"
    if "forward" in own and not any(overrides(head, m) for m in ("embed", "fit", "score", "loss")):
        yield "fewvit never calls `forward`; override `embed`, `fit` or `score`"
    registered = set(head.parameters())
    for name, value in vars(head).items():
        if not name.startswith("_") and not registered.issuperset(_weights_inside(value)):
            yield f"the weights in `{name}` are neither trained nor saved; use an nn.ModuleList"
        if isinstance(value, Tensor) and value.requires_grad:
            yield f"the tensor `{name}` is neither trained nor saved; use an nn.Parameter"


def names_in(member: Any) -> Iterator[str]:
    """Yield the attributes and globals that a method or a property mentions."""
    function = inspect.unwrap(getattr(member, "fget", member))
    if inspect.isfunction(function):
        yield from _names_in_code(function.__code__)


def _names_in_code(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in_code(constant)


def _weights_inside(value: object) -> Iterator[nn.Parameter]:
    items = list(value.values()) if isinstance(value, Mapping) else value
    for item in items if isinstance(items, list | tuple) else ():
        weights = item.parameters() if isinstance(item, nn.Module) else [item]
        yield from (w for w in weights if isinstance(w, nn.Parameter) and w.requires_grad)
