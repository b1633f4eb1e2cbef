"""Run a command, then print its seconds and peak megabytes: watch.py COMMAND...

A child starts with its parent's peak memory, so the parent that measures it must be this small.
"""

import os
import sys
import time

began = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - began, usage.ru_maxrss / 1024)
sys.exit(bool(status))
