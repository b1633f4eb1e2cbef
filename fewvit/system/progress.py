"""Progress bars on stderr."""

import logging
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

from fewvit.errors import log

Result = TypeVar("Result")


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


def counted(description: str, results: Iterator[Result], images: int) -> Iterator[Result]:
    """Pass on one result an image, under a bar. A single image is not worth importing tqdm for."""
    if images > 1:
        return iter(progress_bar(description, images, iterable=results, unit=" images"))
    return results
