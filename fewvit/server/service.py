"""The open index, and the threads and processes that work on it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Request

import fewvit
from fewvit.server import batches
from fewvit.server.admission import Admission
from fewvit.server.folders import Folder
from fewvit.server.metrics import Metrics
from fewvit.server.settings import Settings
from fewvit.server.tuning import Tuner
from fewvit.server.uploads import UNNAMED, Inspection, Problem, Upload, inspect
from fewvit.server.wording import for_client
from fewvit.server.worker import Outcome, Result, Worker, again_if_stale, open_index

ONE_PIXEL = b"P5 1 1 255 \0"


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.index, self.tuner = settings, open_index(settings), Tuner(settings)
        self.admission = Admission(settings.limits)
        self.metrics = Metrics(self.admission)
        self._predicting = ThreadPoolExecutor(settings.cores + 1)  # One may wait for a lock.
        self._editing, self._editor = ThreadPoolExecutor(1), Worker(settings)
        self._folders: dict[str, tuple[Folder, asyncio.TimerHandle]] = {}  # By upload.
        self._predicting_large = ThreadPoolExecutor(1)  # Their turns must hold up no other.
        if self.index.status()["classes"]:  # So that the first client waits for no loading.
            self.index.predict(ONE_PIXEL)

    async def predict(
        self, uploads: list[Upload], top: int, neighbours: int, together: bool
    ) -> list[fewvit.Prediction]:
        found = await asyncio.to_thread(inspect, uploads, self.settings.limits)
        how = {"top": top, "neighbours": neighbours, "together": together}
        work = partial(self._predict, uploads, found, collect=self.settings.collect, **how)
        if not found.is_large:
            return await _done_by(self._predicting, work)
        with self.admission.large.holding(sum(len(upload.content) for upload in uploads)):
            return await _done_by(self._predicting_large, work)

    async def add(self, label: str, uploads: list[Upload], batch: str | None) -> Outcome:
        problems, usable, _ = await asyncio.to_thread(inspect, uploads, self.settings.limits)
        if not usable:
            raise self._refusal(problems)
        done = await _done_by(self._editing, partial(self._add, label, [*usable.values()], batch))
        unread = [self.worded(str(problem)) for problem in problems.values()]
        return done._replace(warnings=unread + done.warnings)

    async def take_files(self, upload: str, parts: list[Upload]) -> None:
        folder = await self._folder_of(upload)
        await _done_by(self._editing, partial(folder.write, parts))

    async def plan(self, upload: str, label_column: str | None) -> dict[str, Any]:
        folder = await self._folder_of(upload)
        plan = await _done_by(self._editing, partial(folder.plan, label_column))
        await self.in_worker(partial(batches.follow, upload, list(plan["classes"])))
        return plan | {"warnings": list(map(self.worded, plan["warnings"]))}

    async def embed_next(self, upload: str, skip_bad: bool) -> Outcome:
        """The outcome's value is how many photos are left."""
        folder = await self._folder_of(upload)

        def embed(examples: list[Any]) -> Outcome:
            prepared = self.index.prepare(examples)
            return self._editor.call(partial(batches.add, upload, None, prepared))

        return await _done_by(self._editing, partial(folder.hand_over, skip_bad, embed))

    def drop_folder(self, upload: str) -> None:
        if upload in self._folders:
            folder, timer = self._folders.pop(upload)
            timer.cancel()
            self._editing.submit(folder.close)

    async def _folder_of(self, upload: str) -> Folder:
        await self.in_worker(partial(batches.follow, upload, []))  # It may be over.
        if upload not in self._folders and len(self._folders) >= batches.MOST_OPEN:
            self.drop_folder(next(iter(self._folders)))
        folder, timer = self._folders.pop(upload, None) or (Folder(self.settings.limits), None)
        if timer:
            timer.cancel()
        loop = asyncio.get_running_loop()
        self._folders[upload] = (
            folder,
            loop.call_later(batches.IDLE_SECONDS, self.drop_folder, upload),
        )
        return folder

    async def call(self, method: str, *arguments: Any, **options: Any) -> Outcome:
        """Call a method of the index in the worker, after the calls that came earlier."""
        return await self.in_worker(methodcaller(method, *arguments, **options))

    async def in_worker(self, call: Callable[[fewvit.Index], Any]) -> Outcome:
        return await _done_by(self._editing, partial(self._editor.call, call))

    def worded(self, message: str) -> str:
        return for_client(message, self.settings.index)

    def close(self) -> None:
        self.tuner.stop()
        for threads in (self._predicting, self._predicting_large, self._editing):
            threads.shutdown(cancel_futures=True)
        self._editor.close()
        for folder, _ in self._folders.values():
            folder.close()

    def _add(self, label: str, uploads: list[Upload], batch: str | None) -> Outcome:
        """This process has the model and the bound on decoding, so it does the embedding."""
        prepared = self.index.prepare([upload.open() for upload in uploads])
        return self._editor.call(partial(batches.add, batch, label, prepared))

    def _predict(
        self, uploads: list[Upload], found: Inspection, **how: Any
    ) -> list[fewvit.Prediction]:
        problems, answers = dict(found.problems), {}
        if files := [upload.open() for upload in found.usable.values()]:
            answers = dict(zip(found.usable, self.index.predict_many(files, **how), strict=True))
        for place, answer in answers.items():
            if answer.error:
                problems[place] = Problem(uploads[place].name, answer.error)
        for place, problem in problems.items():
            answers[place] = fewvit.Prediction(path=None, error=self.worded(problem.cause))
        self.metrics.count_predictions(answers.values())
        if len(problems) == len(uploads):
            raise self._refusal(problems)
        return [replace(answers[n], path=each.name or UNNAMED) for n, each in enumerate(uploads)]

    def _refusal(self, problems: dict[int, Problem]) -> HTTPException:
        """For a request in which no image can be used."""
        causes = "\n".join(map(str, problems.values()))
        return HTTPException(min(each.status for each in problems.values()), self.worded(causes))


async def _done_by(threads: ThreadPoolExecutor, work: Callable[[], Result]) -> Result:
    return await asyncio.wrap_future(threads.submit(again_if_stale, work))


async def _service_of(request: Request) -> Service:
    return request.app.state.service


Served = Annotated[Service, Depends(_service_of)]
