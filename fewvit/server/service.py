"""The open index, and the threads and processes that work on it."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Annotated, Any, TypeVar

from fastapi import Depends, HTTPException, Request

import fewvit
from fewvit.server import batches
from fewvit.server.admission import Admission
from fewvit.server.folders import Folder
from fewvit.server.metrics import Metrics
from fewvit.server.settings import Settings
from fewvit.server.tuning import Tuner
from fewvit.server.uploads import LARGEST_SIDE, UNNAMED, WHOLE, Inspection, Problem, Upload, inspect
from fewvit.server.wording import for_client
from fewvit.server.worker import Outcome, Result, Worker, again_if_stale, open_index

ONE_PIXEL = b"P5 1 1 255 \0"

Answer = TypeVar("Answer", fewvit.Prediction, fewvit.Detection)
Many = Callable[[list[Any]], Iterable[Answer]]


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.index, self.tuner = settings, open_index(settings), Tuner(settings)
        self.admission = Admission(settings.limits)
        self.metrics = Metrics(self.admission)
        self._predicting = ThreadPoolExecutor(settings.cores + 1)  # One may wait for a lock.
        self._editing, self._editor = ThreadPoolExecutor(1), Worker(settings)
        self._folders: dict[str, tuple[Folder, asyncio.TimerHandle]] = {}  # By upload.
        self._predicting_large = ThreadPoolExecutor(1)  # Their turns must hold up no other.
        self._side = WHOLE if (status := self.index.status())["inspects"] else LARGEST_SIDE
        if status["classes"]:  # So that the first client waits for no loading.
            self.index.predict(ONE_PIXEL)

    async def predict(
        self, uploads: list[Upload], top: int, neighbours: int, together: bool
    ) -> list[fewvit.Prediction]:
        how: dict[str, Any] = {"top": top, "neighbours": neighbours, "together": together}
        many = partial(self.index.predict_many, collect=self.settings.collect, **how)
        return await self._answer(uploads, self._side, many, fewvit.Prediction)

    async def detect(
        self, uploads: list[Upload], top: int, min_score: float | None
    ) -> list[fewvit.Detection]:
        many = partial(self.index.detect_many, top=top, min_score=min_score)
        return await self._answer(uploads, WHOLE, many, fewvit.Detection)

    async def propose(self, scene: int) -> fewvit.Detection:
        return await _done_by(self._predicting_large, partial(self.index.propose, scene))

    async def add_scenes(self, uploads: list[Upload]) -> Outcome:
        problems, usable, _ = await asyncio.to_thread(inspect, uploads, self.settings.limits, WHOLE)
        if not usable:
            raise self._refusal(problems)

        def add() -> Outcome:
            """This process has the bound on decoding, and there is nothing to fit."""
            with self.index.recording() as edits:
                ids = self.index.add_scenes([upload.open() for upload in usable.values()])
            return Outcome(ids, [self.worded(str(each)) for each in problems.values()], *edits[-1:])

        return await _done_by(self._editing, add)

    async def edit_scene(self, scene: int, add: list[dict[str, Any]], **rest: Any) -> Outcome:
        def edit() -> Outcome:
            prepared = self.index.prepare_boxes(scene, add)
            return self._editor.call(methodcaller("edit_scene", scene, add=prepared, **rest))

        return await _done_by(self._editing, edit)

    async def add(self, label: str | None, uploads: list[Upload], batch: str | None) -> Outcome:
        """With no `label`, they join the unlabelled photos."""
        limits = self.settings.limits
        problems, usable, _ = await asyncio.to_thread(inspect, uploads, limits, self._side)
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

        def embed(examples: list[Any], backgrounds: list[Path]) -> Outcome:
            prepared = self.index.prepare(examples, backgrounds=backgrounds)
            step = methodcaller("add", None, prepared)
            return self._editor.call(partial(batches.take, upload, step))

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

    def _add(self, label: str | None, uploads: list[Upload], batch: str | None) -> Outcome:
        """This process has the model and the bound on decoding, so it does the embedding."""
        images = [upload.open() for upload in uploads]
        prepared = self.index.prepare(images, unlabelled=label is None)
        step = methodcaller("add", label, prepared)
        if label is None:
            step = methodcaller("add_unlabelled", prepared)
        return self._editor.call(partial(batches.take, batch, step))

    async def _answer(
        self, uploads: list[Upload], side: int, many: Many[Answer], kind: type[Answer]
    ) -> list[Answer]:
        found = await asyncio.to_thread(inspect, uploads, self.settings.limits, side)
        work = partial(self._answers, uploads, found, many, kind)
        if not found.is_large:
            return await _done_by(self._predicting, work)
        with self.admission.large.holding(sum(len(upload.content) for upload in uploads)):
            return await _done_by(self._predicting_large, work)

    def _answers(
        self, uploads: list[Upload], found: Inspection, many: Many[Answer], kind: type[Answer]
    ) -> list[Answer]:
        problems, answers = dict(found.problems), {}
        if files := [upload.open() for upload in found.usable.values()]:
            answers = dict(zip(found.usable, many(files), strict=True))
        for place, answer in answers.items():
            if answer.error:
                problems[place] = Problem(uploads[place].name, answer.error)
        for place, problem in problems.items():
            answers[place] = kind(path=None, error=self.worded(problem.cause))
        self.metrics.count_predictions(answers.values())
        if len(problems) == len(uploads):
            raise self._refusal(problems)
        return [answers[n].at(each.name or UNNAMED) for n, each in enumerate(uploads)]

    def _refusal(self, problems: dict[int, Problem]) -> HTTPException:
        """For a request in which no image can be used."""
        causes = "\n".join(map(str, problems.values()))
        return HTTPException(min(each.status for each in problems.values()), self.worded(causes))


async def _done_by(threads: ThreadPoolExecutor, work: Callable[[], Result]) -> Result:
    return await asyncio.wrap_future(threads.submit(again_if_stale, work))


async def _service_of(request: Request) -> Service:
    return request.app.state.service


Served = Annotated[Service, Depends(_service_of)]
