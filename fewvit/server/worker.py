"""A second process that calls methods of the index.

Edits run Python for long stretches. In the server's own process they would hold up
every prediction, and a crash would take those down too.
"""

import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from fastapi import HTTPException

import fewvit
from fewvit.server.errors import refusal
from fewvit.server.settings import Settings
from fewvit.server.wording import for_client

Result = TypeVar("Result")
BACKGROUND_NICENESS = 10
STOP_SECONDS = 10
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Progress(NamedTuple):
    stage: str
    share: float | None  # Of that stage.
    warnings: list[str]  # So far.


class Outcome(NamedTuple):
    value: Any
    warnings: list[str]
    edit: int | None = None  # The id of the one that it made.


class Worker:
    """It starts at the first call, and ends when the server does. One thread may call at a time.

    One in the `background` yields the cores to predictions, and may be interrupted.
    """

    def __init__(self, settings: Settings, background: bool = False) -> None:
        self._settings, self._background = settings, background
        self._process: BaseProcess | None = None

    def start(self) -> None:
        if self._process and self._process.is_alive():
            return
        context = multiprocessing.get_context("spawn")  # A fork would copy other threads' locks.
        self._pipe, theirs = context.Pipe()
        arguments = theirs, self._settings, self._background
        self._process = context.Process(target=_work, args=arguments)
        with _holding_signals():
            self._process.start()
        theirs.close()

    def call(
        self, call: Callable[[fewvit.Index], Any], watch: Callable[[Progress], None] | None = None
    ) -> Outcome:
        """`call` crosses to the other process, so it cannot be a lambda."""
        self.start()
        try:
            self._pipe.send(call)
            while isinstance(reply := self._pipe.recv(), Progress):
                if watch:
                    watch(reply)
        except (EOFError, OSError):
            self.close()
            raise HTTPException(
                500, "The work stopped before it was done, perhaps for lack of memory. Try again."
            ) from None
        if isinstance(reply, fewvit.FewvitError):
            raise reply
        return reply

    def interrupt(self) -> None:
        if process := self._process:
            process.terminate()
            process.join(STOP_SECONDS)
            process.kill()

    def close(self) -> None:
        if self._process:
            self._pipe.close()
            self._process.join()


def again_if_stale(work: Callable[[], Result]) -> Result:
    """A rebuild may land between embedding a photo and using its vector."""
    try:
        return work()
    except fewvit.FewvitError as error:
        if error.kind != "stale":
            raise
        return work()


class _Relay(logging.Handler):
    """It keeps warnings for the outcome, and passes the rest on as progress."""

    def __init__(self, pipe: Connection, index: Path) -> None:
        super().__init__()
        self._pipe, self._index = pipe, index
        self.warnings: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            self.warnings.append(for_client(record.getMessage(), self._index))
        else:
            share = getattr(record, "share", None)
            self._pipe.send(Progress(record.getMessage(), share, self.warnings))


def _work(pipe: Connection, settings: Settings, background: bool) -> None:
    relay = _Relay(pipe, settings.index)
    for name in ("fewvit", "fewvit.progress"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [relay], False
        logger.setLevel(logging.DEBUG)
    index = None
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):  # The server is done with it.
        _settle(background)
        while call := pipe.recv():
            relay.warnings = []
            try:
                index = index or open_index(settings)
                with index.recording() as edits:
                    value = call(index)
                pipe.send(Outcome(value, relay.warnings, *edits[-1:]))
            except fewvit.FewvitError as error:
                pipe.send(error)
            except OSError as error:
                pipe.send(refusal("state", f"Nothing was changed: {error.strerror or error}."))


@contextmanager
def _holding_signals() -> Iterator[None]:
    """A process that starts meanwhile gets none until it calls `_settle`."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            resource_tracker.ensure_running()  # Its own start would let the signals through again.
            before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


def _settle(background: bool) -> None:
    """A signal to the whole group must not cut short an edit that the server means to finish."""
    for number in STOP_SIGNALS:
        signal.signal(number, _leave if background else signal.SIG_IGN)
    if sys.platform != "win32":
        os.nice(BACKGROUND_NICENESS if background else 0)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _leave(number: int, frame: object) -> None:
    """Ctrl+C and the server may both signal it, and the second must not cut its cleaning short."""
    for each in STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    raise SystemExit


def open_index(settings: Settings) -> fewvit.Index:
    fewvit.limit_decoding(settings.limits.shared_pixels)
    return fewvit.Index(settings.index, head=settings.head, device=settings.device)
