"""Progress bars on stderr."""

import logging
import sys
from collections.abc import Iterable
from operator import length_hint
from typing import Any, TypeVar

from fewvit.errors import log

Item = TypeVar("Item")


def progress_bar(description: str, total: float | None, **style: Any) -> Any:
    """Return a tqdm bar. It stays hidden for short jobs, and updates rarely in a log file."""
    from tqdm import tqdm

    interactive = sys.stderr is not None and sys.stderr.isatty()
    return tqdm(
        desc=description,
        total=total,
        delay=1 if interactive else 5,
        mininterval=0.2 if interactive else 10,
        leave=False,
        disable=log.getEffectiveLevel() > logging.WARNING,
        **style,
    )


def counted(description: str, images: Iterable[Item]) -> Iterable[Item]:
    """Pass images on under a bar. One is not worth importing tqdm for, and a stream has no end."""
    if (total := length_hint(images)) > 1:
        return progress_bar(description, total, iterable=images, unit=" images")
    return images
