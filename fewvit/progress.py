"""Progress bars on stderr."""

import logging
import sys
from typing import Any

from fewvit.errors import log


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
