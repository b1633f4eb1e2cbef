"""Where the `fewvit` process starts. `python -m fewvit` is also how torchrun starts it."""

import atexit
import gc
import os

from fewvit.threads import cores


def launch() -> None:
    # Imports make millions of objects that never die. Searching them for cycles again and again,
    # and once more on the way out, is a large part of a short command.
    gc.set_threshold(2000, 10, 1000)
    atexit.register(gc.freeze)
    if cores() != os.cpu_count():  # torch and NumPy would use all the cores of the host.
        os.environ.setdefault("OMP_NUM_THREADS", str(cores()))
    from fewvit.cli import main

    main()


if __name__ == "__main__":
    launch()
