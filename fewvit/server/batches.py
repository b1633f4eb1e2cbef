"""Uploads that take several requests, and are one edit. These functions run in the worker."""

import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import fewvit
from fewvit.server.errors import refusal

IDLE_SECONDS = 3600
MOST_OPEN = 16  # Past this, the one that has been idle longest is dropped.

_open: dict[str, tuple[Any, float]] = {}  # Each batch and when it was last used, in that order.


def begin(labels: Sequence[str], index: fewvit.Index) -> str:
    for key, (_, used) in list(_open.items()):
        if len(_open) >= MOST_OPEN or time.monotonic() - used > IDLE_SECONDS:
            cancel(key, index)
    _open[key := secrets.token_hex(16)] = index.batch(labels), time.monotonic()
    return key


def follow(key: str, labels: Sequence[str], index: fewvit.Index) -> None:
    _batch(key).follow(labels)


def take(key: str | None, step: Callable[[Any], None], index: fewvit.Index) -> int:
    """The `step` gives a batch some images. Without a `key`, they are the whole upload."""
    if key is not None:
        step(_batch(key))
        return 0
    with closing(index.batch()) as batch:
        step(batch)
        return batch.finish()


def finish(key: str, index: fewvit.Index) -> int:
    added = _batch(key).finish()
    del _open[key]
    return added


def cancel(key: str, index: fewvit.Index) -> None:
    _batch(key).close()
    del _open[key]


def _batch(key: str) -> Any:
    if key not in _open:
        raise refusal("missing", "This upload is over, or was cut short. Add the photos again.")
    batch, _ = _open.pop(key)
    _open[key] = batch, time.monotonic()
    return batch
