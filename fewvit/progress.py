"""Progress bars on stderr, or log records for a program that shows progress in its own way."""

import io
import logging
import sys
import threading
from collections.abc import Iterable
from functools import cache
from operator import length_hint
from typing import Any, TypeVar

from fewvit.errors import log

Item = TypeVar("Item")
reports = logging.getLogger("fewvit.progress")  # With a handler, it takes the bars' place.


def progress_bar(description: str, total: float | None, **style: Any) -> Any:
    """Return a tqdm bar. It stays hidden for short jobs, and updates rarely in a log file."""
    if reports.handlers:
        return _bar_class()(desc=description, total=total, file=io.StringIO(), **style)
    interactive = sys.stderr is not None and sys.stderr.isatty()
    return _bar_class()(
        desc=description,
        total=total,
        delay=1 if interactive else 5,
        mininterval=0.2 if interactive else 10,
        leave=False,
        disable=log.getEffectiveLevel() > logging.WARNING,
        **style,
    )


@cache
def _bar_class() -> Any:
    """tqdm's own lock spans forks, so a worker that was killed holding it would hang the rest."""
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # No thread that could hold the lock during a fork.

        def display(self, *arguments: Any, **options: Any) -> Any:
            if not reports.handlers:
                return super().display(*arguments, **options)
            share = min(1.0, self.n / (self.total or 1))
            return reports.debug(self.desc, extra={"share": share})

    Bar.set_lock(threading.RLock())
    return Bar


def counted(description: str, images: Iterable[Item]) -> Iterable[Item]:
    """Pass images on under a bar. One is not worth importing tqdm for, and a stream has no end."""
    if (total := length_hint(images)) > 1:
        return progress_bar(description, total, iterable=images, unit=" images")
    return images
