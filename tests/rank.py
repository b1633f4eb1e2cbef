"""The command line as one of several ranks, watched for threads that outlive it.

With STOP_AT set, it sends itself SIGTERM during that episode.
"""

import atexit
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from fewvit.__main__ import launch


@atexit.register  # The first to register is the last to run.
def require_no_gloo_workers():
    # A thread that has just been joined may be listed for a moment more, or vanish as it is read.
    for _ in range(500):
        with suppress(OSError):
            names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
            if not any("gloo" in name for name in names):
                return
        time.sleep(0.01)
    os.write(2, b"Gloo's threads are still running, and may abort the exit.\n")
    os._exit(99)


def stop_at(episode):
    from fewvit.training.plan import Plan

    draw = Plan.draw

    def draw_and_signal(self, number):
        if number == episode:
            signal.raise_signal(signal.SIGTERM)
        return draw(self, number)

    Plan.draw = draw_and_signal


if "STOP_AT" in os.environ:
    stop_at(int(os.environ["STOP_AT"]))
launch()
