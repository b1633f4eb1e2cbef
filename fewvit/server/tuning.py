"""One tuning at a time, in the background. `Index.rebuild` takes along the edits made meanwhile."""

import threading
import time
from functools import partial
from typing import Any

from fastapi import HTTPException

import fewvit
from fewvit import FewvitError
from fewvit.server.schemas import TuningRequest, TuningState
from fewvit.server.settings import Settings
from fewvit.server.wording import for_client
from fewvit.server.worker import Progress, Worker


class Tuner:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._worker = settings, Worker(settings, background=True)
        self._state, self._began = TuningState(state="idle"), 0.0
        self._thread: threading.Thread | None = None
        self._stopping = False
        self._turn = threading.Lock()  # For starting and stopping.

    @property
    def state(self) -> TuningState:
        return self._timed() if self._state.state == "running" else self._state

    def start(self, request: TuningRequest) -> None:
        with self._turn:
            if self._state.state == "running":
                raise HTTPException(409, "The index is learning already. Wait for it, or stop it.")
            self._worker.start()
            self._state = TuningState(
                state="running", finder=request.finder, stage="Loading the model"
            )
            self._began, self._stopping = time.monotonic(), False
            self._thread = threading.Thread(target=self._run, args=[request])
            self._thread.start()

    def stop(self) -> None:
        with self._turn:
            if self._thread and self._thread.is_alive():
                self._stopping = True
                self._worker.interrupt()
                self._thread.join()

    def _run(self, request: TuningRequest) -> None:
        try:
            warnings = self._worker.call(partial(_rebuild, request), self._note).warnings
            ended = TuningState(state="done", warnings=warnings)
        except FewvitError as error:
            cause = for_client(str(error), self._settings.index)
            ended = TuningState(state="failed", error=cause)
        except HTTPException as error:
            failed = TuningState(state="failed", error=error.detail)
            ended = TuningState(state="stopped") if self._stopping else failed
        self._worker.close()  # It holds gigabytes.
        self._state = ended.model_copy(
            update={"seconds": self._timed().seconds, "finder": request.finder}
        )

    def _note(self, progress: Progress) -> None:
        self._state = self._state.model_copy(update=progress._asdict())

    def _timed(self) -> TuningState:
        return self._state.model_copy(update={"seconds": time.monotonic() - self._began})


def _rebuild(request: TuningRequest, index: fewvit.Index) -> None:
    how: dict[str, Any] = {"tune": True, "minutes": request.minutes}
    how = {"detect": True} if request.finder else how
    recipe, inspects = "accurate" if request.accurate else None, index.status()["inspects"]
    index.rebuild(recipe=recipe, strict=False, inspect=inspects, **how)
