"""How many cores this process may keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(allowed or 1, quota() or allowed or 1)


@cache
def quota(root: Path = Path("/")) -> int | None:
    """Return the cores' worth of time that Linux grants a capped container or service."""
    shares = []
    for folder in _control_groups(root):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # Versions 2 and 1.
            with suppress(OSError, ValueError):  # With no cap, the time is "max" or -1.
                time, period = " ".join((folder / name).read_text() for name in files).split()
                shares.append(int(time) / int(period))
    return min((math.ceil(share) for share in shares if share > 0), default=None)


def _control_groups(root: Path) -> Iterator[Path]:
    """A cap on any group above this process's binds it too."""
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = PurePosixPath(path.lstrip("/"))
                top = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
                yield from (top / group for group in (own, *own.parents))
