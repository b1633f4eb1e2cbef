"""Turn values from the command line, TOML or Python into the types that were declared."""

import inspect
import math
import types
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from fewvit.errors import FewvitError

BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
BOOLEANS |= dict.fromkeys(("false", "no", "off", "0"), False)


class Size(NamedTuple):
    """Pixels, written 224 or 56x224 (height x width)."""

    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.height}x{self.width}"


class Span(NamedTuple):
    """A count or an inclusive range, written 5 or 5-20."""

    low: int
    high: int

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"{self.low}-{self.high}"


class Option(NamedTuple):
    kind: Any
    default: Any


def declared(function: Callable[..., Any]) -> dict[str, Option]:
    """Return a function's parameters that have defaults. An unannotated one is typed by it."""
    hints = get_type_hints(function)
    return {
        name: Option(hints.get(name, type(parameter.default)), parameter.default)
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.default is not parameter.empty
    }


def describe(kind: Any) -> str:
    """Say what a type accepts, in a user's words."""
    if get_origin(kind) is Literal:
        return " or ".join(get_args(kind))
    if get_origin(kind) in (Union, types.UnionType):
        return " or ".join(map(describe, get_args(kind)))
    words = {
        bool: "true or false",
        int: "a whole number",
        float: "a number",
        str: "text",
        type(None): "none",
        Size: "a size like 224 or 56x224",
        Span: "a count like 5 or a range like 5-20",
    }
    return words.get(kind, str(kind))


def coerce(name: str, value: Any, kind: Any) -> Any:
    try:
        return _convert(value, kind)
    except (TypeError, ValueError, KeyError, OverflowError):
        raise FewvitError(f"Option {name} must be {describe(kind)}, not {value!r}.") from None


def parse_pairs(pairs: Iterable[str]) -> dict[str, str]:
    options = {}
    for pair in pairs:
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not equals or not key:
            raise FewvitError(f"-o takes KEY=VALUE, not {pair!r}.")
        options[key.replace("-", "_")] = value
    return options


def whole_number(flag: str, value: Any, least: int) -> int:
    """Check a count that came through the Python API, where no parser has."""
    number = coerce(flag, value, int)
    if number < least:
        raise FewvitError(f"--{flag} must be at least {least}, not {number}.")
    return number


def share(flag: str, value: Any) -> float:
    number = coerce(flag, value, float)
    if not 0 < number < 1:
        raise FewvitError(f"--{flag} must be above 0 and below 1, not {number}.")
    return number


def _convert(value: Any, kind: Any) -> Any:
    if get_origin(kind) in (Union, types.UnionType):
        for member in sorted(get_args(kind), key=lambda member: member is not type(None)):
            try:
                return _convert(value, member)
            except (TypeError, ValueError, KeyError):
                continue
        raise ValueError
    if get_origin(kind) is Literal:
        return {choice: choice for choice in get_args(kind)}[value]
    if kind is type(None):
        return {"none": None}[str(value).lower()]
    if kind is bool:
        return BOOLEANS[str(value).lower()]
    if kind in (Size, Span):
        return _pair(value, kind)
    if kind is int:
        return int(value if isinstance(value, Integral) else str(value))
    if kind is float and not math.isfinite(float(value)):
        raise ValueError
    return kind(value) if kind in (float, str) else value


def _pair(value: Any, kind: type[Size] | type[Span]) -> Size | Span:
    separator = "x" if kind is Size else "-"
    parts = value if isinstance(value, list | tuple) else str(value).lower().split(separator)
    first, second = map(int, parts * 2 if len(parts) == 1 else parts)
    if min(first, second) < 1 or (kind is Span and first > second):
        raise ValueError
    return kind(first, second)
