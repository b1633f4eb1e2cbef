"""How fewvit tells a user that something is wrong."""

import difflib
import logging
import os
import unicodedata
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path

log = logging.getLogger("fewvit")
# What code raises on JSON of the wrong shape, when torch and timm are among its readers.
MALFORMED = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RuntimeError,
    AssertionError,
)


class FewvitError(Exception):
    """A problem that the user can put right. The message gives the cause and the remedy.

    `kind` is for programs. It is "invalid" unless a subclass says more.
    """

    kind = "invalid"


class MissingError(FewvitError):
    """The index has no such class or photo."""

    kind = "missing"


class StateError(FewvitError):
    """The request is sound, but the index is empty, busy, damaged or otherwise unable."""

    kind = "state"


class StaleError(FewvitError):
    """Another program changed the index meanwhile. The same call is likely to work now."""

    kind = "stale"


def require_torch(work: str = "This") -> None:
    if find_spec("torch") is None:
        raise FewvitError(
            f"{work} needs torch, which the lite install leaves out. In a clone of fewvit, run "
            "`pip install .`"
        )


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the closest choice, or else all of them."""
    choices = sorted(choices)
    if close := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {listing(choices, 60)}."


def listing(items: Sequence[object], most: int = 20, separator: str = ", ") -> str:
    """Join the first `most` items, and count the rest."""
    more = [f"and {len(items) - most} more"] if len(items) > most else []
    return separator.join([*map(str, items[:most]), *more])


def plural(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith(("s", "x")) else "s"
    return f"{count:,} {noun}{ending}"


def first_line(error: BaseException) -> str:
    """Return the gist of a library's exception."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def cause_of(error: BaseException) -> str:
    """As `first_line`, without the number and the path that a system error adds."""
    return getattr(error, "strerror", None) or first_line(error)


def require_format(found: object, supported: int, name: object) -> None:
    """Refuse a stored format that this release cannot read."""
    if not isinstance(found, int) or found < 1:
        raise FewvitError(f"{name} is damaged: it has no format version. Restore it from a copy.")
    if found > supported:
        raise FewvitError(
            f"{name} has format {found}, which is newer than this fewvit reads ({supported}). "
            "Upgrade fewvit to open it."
        )


def printable(text: str | Path) -> str:
    """Escape what a terminal would obey or choke on, so that a label is shown as text."""
    unsafe = ("Cc", "Cs", "Zl", "Zp")
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) in unsafe else c for c in os.fspath(text)
    )
