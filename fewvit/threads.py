"""Spreading work that releases the GIL over the cores."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import chain
from typing import TypeVar

import loky

cores = cache(loky.cpu_count)  # Within a container's quota.
Item = TypeVar("Item")
Result = TypeVar("Result")
WAIT_SECONDS = 0.02  # Longer than a busy thread waits for its turn.


def once(make: Callable[[], Result]) -> Callable[[], Result]:
    """Remember the result. Threads that ask meanwhile wait for it."""
    lock, remembered = threading.Lock(), cache(make)

    def made() -> Result:
        with lock:
            return remembered()

    return made


def in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Map in order on every core, staying only a few items ahead of the consumer."""
    return chain.from_iterable(batches_in_threads(work, items))


def batches_in_threads(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    live: bool = False,
    ahead: int = 4,
    per_core: float = 1,
) -> Iterator[list[Result]]:
    """As `in_threads`, with the results that are ready together. Each core gets so many `ahead`.
    Work that waits for other threads needs more than one thread `per_core`.

    A `live` source, such as a camera, may keep us waiting. Once it has, and at its first item, the
    results go out before the next item is asked for. They also go out before its error does.
    """
    if isinstance(items, list) and len(items) == 1:  # Starting a thread would only delay it.
        yield [work(items[0])]
        return
    pending: deque[Future[Result]] = deque()

    def take_ready() -> list[Result]:
        ready = [pending.popleft().result()]
        while pending and pending[0].done():
            ready.append(pending.popleft().result())
        return ready

    def take_all() -> Iterator[list[Result]]:
        while pending:
            yield take_ready()

    with ThreadPoolExecutor(math.ceil(per_core * cores())) as pool:
        source, asked = iter(items), -math.inf
        while True:
            try:
                item = next(source)
            except StopIteration:
                break
            except Exception:
                yield from take_all()
                raise
            pending.append(pool.submit(work, item))
            if live and _idle_seconds() - asked > WAIT_SECONDS:
                yield from take_all()
            elif pending[0].done() or len(pending) > ahead * cores():
                yield take_ready()
            asked = _idle_seconds()
        yield from take_all()


def _idle_seconds() -> float:
    """A clock that runs while this thread does not."""
    return time.monotonic() - time.thread_time()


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


def noting(items: Iterable[Item], noted: deque[Item]) -> Iterable[Item]:
    """Pass the items on, and note each. A list stays one, since a stream is read more warily."""
    if isinstance(items, list):
        noted.extend(items)
        return items

    def note(item: Item) -> Item:
        noted.append(item)
        return item

    return map(note, items)
