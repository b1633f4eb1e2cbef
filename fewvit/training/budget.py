"""How long a run may take, and when the clock of `--minutes` starts."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

_launched: ContextVar[float | None] = ContextVar("launched", default=None)


@dataclass(frozen=True)
class Budget:
    """A run ends at whichever limit it meets first."""

    started: float  # On the monotonic clock.
    episodes: float = math.inf
    seconds: float = math.inf


@contextmanager
def counting_from_launch() -> Iterator[None]:
    """Start the clock now, so that the seconds spent importing torch count too."""
    token = _launched.set(time.monotonic())
    try:
        yield
    finally:
        _launched.reset(token)


def start() -> float:
    return _launched.get() or time.monotonic()
