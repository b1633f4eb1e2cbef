"""The open index, and the threads and processes that work on it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import Annotated, Any

from fastapi import Depends, Request

import fewvit
from fewvit.server.admission import Admission
from fewvit.server.metrics import Metrics
from fewvit.server.settings import Settings
from fewvit.server.tuning import Tuner
from fewvit.server.uploads import UNNAMED, Problem, Upload, problem_with, refusal_of
from fewvit.server.worker import Outcome, Worker, again_if_stale, open_index

ONE_PIXEL = b"P5 1 1 255 \0"


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.index, self.tuner = settings, open_index(settings), Tuner(settings)
        self.admission = Admission(settings.limits)
        self.metrics = Metrics(self.admission)
        self._predicting = ThreadPoolExecutor(settings.cores + 1)  # One may wait for a lock.
        self._editing, self._editor = ThreadPoolExecutor(1), Worker(settings)
        if self.index.status()["classes"]:  # So that the first client waits for no loading.
            self.index.predict(ONE_PIXEL)

    async def predict(
        self, uploads: list[Upload], top: int, neighbours: int, together: bool
    ) -> list[fewvit.Prediction]:
        how = {"top": top, "neighbours": neighbours, "together": together}
        work = partial(self._predict, uploads, collect=self.settings.collect, **how)
        return await asyncio.wrap_future(self._predicting.submit(again_if_stale, work))

    async def add(self, label: str, uploads: list[Upload]) -> Outcome:
        """An upload has no original here to go back to, so its copy is always kept."""
        problems = await asyncio.to_thread(self._problems, uploads)
        if len(problems) == len(uploads):
            raise refusal_of(list(problems.values()))
        usable = [upload for place, upload in enumerate(uploads) if place not in problems]
        added, warnings = await self.in_worker(partial(_add, label, usable))
        return Outcome(added, [*map(str, problems.values()), *warnings])

    async def call(self, method: str, *arguments: Any, **options: Any) -> Outcome:
        """Call a method of the index in the worker, after the calls that came earlier."""
        return await self.in_worker(methodcaller(method, *arguments, **options))

    async def in_worker(self, call: Callable[[fewvit.Index], Any]) -> Outcome:
        done = self._editing.submit(again_if_stale, partial(self._editor.call, call))
        return await asyncio.wrap_future(done)

    def close(self) -> None:
        self.tuner.stop()
        self._predicting.shutdown(cancel_futures=True)
        self._editing.shutdown(cancel_futures=True)
        self._editor.close()

    def _predict(self, uploads: list[Upload], **how: Any) -> list[fewvit.Prediction]:
        problems, answers = self._problems(uploads), {}
        if places := [place for place in range(len(uploads)) if place not in problems]:
            found = self.index.predict_many([uploads[place].open() for place in places], **how)
            answers = dict(zip(places, found, strict=True))
        for place, answer in answers.items():
            if answer.error:
                problems[place] = Problem(uploads[place].name, answer.error)
        for place, problem in problems.items():
            answers[place] = fewvit.Prediction(path=None, error=problem.cause)
        self.metrics.count_predictions(answers.values())
        if len(problems) == len(uploads):
            raise refusal_of(list(problems.values()))
        return [replace(answers[n], path=each.name or UNNAMED) for n, each in enumerate(uploads)]

    def _problems(self, uploads: list[Upload]) -> dict[int, Problem]:
        found = (problem_with(upload, self.settings.limits) for upload in uploads)
        return {place: problem for place, problem in enumerate(found) if problem}


def _add(label: str, uploads: list[Upload], index: fewvit.Index) -> int:
    return index.add(label, [upload.open() for upload in uploads], keep_photos=True)


async def _service_of(request: Request) -> Service:
    return request.app.state.service


Served = Annotated[Service, Depends(_service_of)]
