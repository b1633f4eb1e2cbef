"""Spreading work that releases the GIL over the cores."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Map in order on every core, staying only a few items ahead of the consumer."""
    return chain.from_iterable(batches_in_threads(work, items))


def batches_in_threads(
    work: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[list[Result]]:
    """As `in_threads`, with the results that are ready together.

    They go out before the next item is asked for, since a camera may take long to give one.
    """
    workers = cores()
    pending: deque[Future[Result]] = deque()

    def take_ready() -> list[Result]:
        ready = [pending.popleft().result()]
        while pending and pending[0].done():
            ready.append(pending.popleft().result())
        return ready

    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if pending[0].done() or len(pending) > 4 * workers:
                yield take_ready()
        while pending:
            yield take_ready()


def gathered(batches: Iterable[list[Item]], seconds: float) -> Iterator[list[Item]]:
    """Join batches until so many seconds have gone on making them."""
    items: list[Item] = []
    began = time.monotonic()
    for batch in batches:
        items += batch
        if time.monotonic() - began >= seconds:
            yield items
            items, began = [], time.monotonic()
    if items:
        yield items
