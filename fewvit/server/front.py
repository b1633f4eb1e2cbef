"""What every request passes first: the guard, the limits and the metrics."""

import asyncio
import time
from contextlib import suppress

from fastapi import HTTPException, Request
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fewvit.server.admission import Admission
from fewvit.server.errors import error_response
from fewvit.server.guard import HEADERS, require_allowed
from fewvit.server.metrics import Metrics
from fewvit.server.settings import Settings

LINGER_SECONDS = 2


class Front:
    def __init__(
        self, app: ASGIApp, settings: Settings, admission: Admission, metrics: Metrics
    ) -> None:
        self._app, self._settings = app, settings
        self._admission, self._metrics = admission, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, began = Exchange(receive, send), time.perf_counter()
        request = Request(scope, exchange.receive)
        try:
            require_allowed(request, self._settings)
            async with self._admission.admitting(request) as receive_again:
                await self._app(scope, receive_again, exchange.send)
        except HTTPException as refusal:
            response = error_response(refusal.status_code, refusal.detail, refusal.headers)
            await response(scope, exchange.receive, exchange.send)
        finally:
            self._metrics.count_request(scope, exchange.status, time.perf_counter() - began)


class Exchange:
    """One request and its response, to which it adds the guard's headers."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self._has_whole_body = False
        self.status = 500

    async def receive(self) -> Message:
        message = await self._receive()
        self._has_whole_body = not message.get("more_body")
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            MutableHeaders(scope=message).update(HEADERS)
        elif self.status >= 400 and not self._has_whole_body:
            await self._send({**message, "more_body": True})
            await self._linger()
            message = {"type": "http.response.body"}
        await self._send(message)

    async def _linger(self) -> None:
        """Throw the body away. A client that is cut off while it sends never sees the refusal."""
        with suppress(TimeoutError):
            async with asyncio.timeout(LINGER_SECONDS):
                while not self._has_whole_body:
                    await self.receive()
