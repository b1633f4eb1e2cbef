"""When the clock of `--minutes` starts."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_launched: ContextVar[float | None] = ContextVar("launched", default=None)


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
