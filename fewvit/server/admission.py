"""Turning away what is too large or too many. A request takes its place once its body is here."""

import asyncio
import io
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from urllib.parse import parse_qsl

from fastapi import HTTPException, Request
from starlette.types import Message, Receive

from fewvit.server.guard import READING, is_edit
from fewvit.server.settings import MEGABYTE, Limits

EDIT_QUERIES = {"/v1/photos": ("label", "upload"), "/v1/unlabelled": ("upload",)}
IMAGE_ROUTES = ("/v1/predict", "/v1/detect", "/v1/photos", "/v1/unlabelled", "/v1/scenes")
SLOW_SECONDS = 1  # A body that has taken longer gives way to another, if there is no room for both.


@dataclass(eq=False)
class Arrival:
    """A body that is on its way."""

    deadline: asyncio.Timeout
    began: float
    size: int = 0


@dataclass
class Queue:
    """The requests of one kind that have begun and not finished."""

    name: str
    limit: int
    most_bytes: int
    requests: int = 0
    held_bytes: int = 0
    arrivals: list[Arrival] = field(default_factory=list)  # Oldest first.

    def require_room(self, size: int = 0) -> None:
        def is_full() -> bool:
            return self.held_bytes + sum(a.size for a in self.arrivals) + size > self.most_bytes

        now = asyncio.get_running_loop().time()
        for slow in [a for a in self.arrivals if a.size and a.began + SLOW_SECONDS < now]:
            if is_full() and not slow.deadline.expired():
                slow.deadline.reschedule(now)
                slow.size = 0
        if self.requests >= self.limit or is_full():
            message = f"The queue of {self.name} is full. Try again in a moment."
            raise HTTPException(429, message, {"Retry-After": "1"})

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        self.require_room(size)
        self.requests, self.held_bytes = self.requests + 1, self.held_bytes + size
        try:
            yield
        finally:
            self.requests, self.held_bytes = self.requests - 1, self.held_bytes - size


class Admission:
    """Each kind has a queue of its own, so that a backlog of edits turns away no prediction."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.predictions = Queue("predictions", limits.queue, limits.held_bytes)
        self.edits = Queue("edits", limits.queue, limits.held_bytes)
        self.reads = Queue("reads", limits.reads, limits.json_bytes)
        # These wait their turns, and may take only half of the predictions' room meanwhile.
        self.large = Queue("large images", max(1, limits.queue // 2), limits.held_bytes // 2)

    @asynccontextmanager
    async def admitting(self, request: Request) -> AsyncIterator[Receive]:
        """Read the body and hold a place for the request. Yield a way to read that body again."""
        _require_plain_query(request)
        queue = self._queue_of(request)
        unread = [await self._whole_message(request, queue)]

        async def receive() -> Message:
            return unread.pop() if unread else await request.receive()

        with queue.holding(len(unread[0]["body"])):
            yield receive

    async def _whole_message(self, request: Request, queue: Queue) -> Message:
        """One buffer goes back to the system when it is freed. Many small chunks would not."""
        limits, body = self._limits, io.BytesIO()
        path = request.scope["path"]
        has_files = path in IMAGE_ROUTES or path.endswith("/files")
        most = limits.body_bytes if has_files else limits.json_bytes
        if (announced := int(request.headers.get("content-length", 0))) > most:
            raise _too_large(most)
        queue.require_room(announced)
        deadline = asyncio.timeout(limits.body_seconds)
        message: Message = {"more_body": True}
        queue.arrivals.append(arrival := Arrival(deadline, asyncio.get_running_loop().time()))
        try:
            async with deadline:
                while message.get("more_body"):
                    message = await request.receive()
                    body.write(message.get("body", b""))
                    if body.tell() > most:
                        raise _too_large(most)
                    arrival.size = body.tell()
                    queue.require_room()
        except TimeoutError:
            cause = f"The body did not arrive within {limits.body_seconds:g} seconds, or before "
            raise HTTPException(408, f"{cause}its room was needed. Send less at a time.") from None
        finally:
            queue.arrivals.remove(arrival)
        return {**message, "body": body.getvalue()}

    def _queue_of(self, request: Request) -> Queue:
        if request.method in READING:
            return self.reads
        return self.edits if is_edit(request) else self.predictions


def _too_large(most: int) -> HTTPException:
    limit = f"{most / MEGABYTE:g} MB"
    return HTTPException(
        413, f"The request is over the limit of {limit}. Send fewer or smaller files."
    )


def _require_plain_query(request: Request) -> None:
    """The framework would guess at these or ignore them, and so could make the wrong edit."""
    try:
        query = request.scope["query_string"].decode("ascii")
        pairs = parse_qsl(query, keep_blank_values=True, errors="strict")
    except UnicodeDecodeError:
        raise HTTPException(400, "The query is not percent-encoded UTF-8. Encode it.") from None
    for name, count in Counter(name for name, _ in pairs).most_common(1):
        if count > 1:
            raise HTTPException(400, f"The query has `{name}` more than once. Give one.")
    known = EDIT_QUERIES.get(request.scope["path"], ("label",))
    if is_edit(request) and (ignored := [name for name, _ in pairs if name not in known]):
        raise HTTPException(400, f"No edit takes `{ignored[0]}` in its query. See /openapi.json.")
