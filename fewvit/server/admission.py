"""Turning away what is too large or too many, before its body is in memory."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import parse_qsl

from fastapi import HTTPException, Request
from starlette.types import Message, Receive

from fewvit.server.guard import READING, is_edit
from fewvit.server.settings import MEGABYTE, Limits

IMAGE_ROUTES = ("/v1/predict", "/v1/photos")


@dataclass
class Queue:
    """The requests of one kind that have begun and not finished."""

    name: str
    limit: int
    requests: int = 0
    held_bytes: int = 0


class Admission:
    """Each kind has a queue of its own, so that a backlog of edits turns away no prediction."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.predictions = Queue("predictions", limits.queue)
        self.edits = Queue("edits", limits.queue)
        self.reads = Queue("reads", limits.reads)

    @contextmanager
    def admitting(self, request: Request) -> Iterator[Receive]:
        """Hold a place for the request. Yield a way to read its body that keeps the limits."""
        _require_plain_query(request)
        limits, queue = self._limits, self._queue_of(request)
        most = limits.body_bytes if request.scope["path"] in IMAGE_ROUTES else limits.json_bytes
        size = int(request.headers.get("content-length", 0))
        if size > most:
            raise _too_large(most)
        if "transfer-encoding" in request.headers:  # It does not say how long it is.
            size = most
        if queue.requests >= queue.limit or queue.held_bytes + size > limits.held_bytes:
            message = f"The queue of {queue.name} is full. Try again in a moment."
            raise HTTPException(429, message, {"Retry-After": "1"})
        queue.requests, queue.held_bytes = queue.requests + 1, queue.held_bytes + size
        try:
            yield _limited(request.receive, most, limits.body_seconds)
        finally:
            queue.requests, queue.held_bytes = queue.requests - 1, queue.held_bytes - size

    def _queue_of(self, request: Request) -> Queue:
        if request.method in READING:
            return self.reads
        return self.edits if is_edit(request) else self.predictions


def _limited(receive: Receive, most: int, seconds: float) -> Receive:
    received, deadline = 0, asyncio.get_running_loop().time() + seconds

    async def receive_within_limits() -> Message:
        nonlocal received
        try:
            async with asyncio.timeout_at(deadline):
                message = await receive()
        except TimeoutError:
            cause = f"The body did not arrive within {seconds:g} seconds. Send less at a time."
            raise HTTPException(408, cause) from None
        received += len(message.get("body", b""))
        if received > most:
            raise _too_large(most)
        return message

    return receive_within_limits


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
    if is_edit(request) and (ignored := [name for name, _ in pairs if name != "label"]):
        raise HTTPException(400, f"No edit takes `{ignored[0]}` in its query. See /openapi.json.")
