"""Every failure, as a status with `{"error": "the cause and the remedy"}`."""

import json
from collections.abc import Mapping
from pathlib import Path

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException as RoutingError

from fewvit import FewvitError
from fewvit.server.wording import for_client

STATUS_BY_KIND = {"missing": 404, "state": 409, "stale": 409, "too large": 413}


def error_response(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps({"error": message}), status, headers, "application/json")


def refusal(kind: str, message: str) -> FewvitError:
    error = FewvitError(message)
    error.kind = kind
    return error


def status_of(error: FewvitError) -> int:
    return STATUS_BY_KIND.get(error.kind, 400)


def explain_errors(app: FastAPI, index: Path) -> None:
    @app.exception_handler(FewvitError)
    async def from_fewvit(request: Request, error: FewvitError) -> Response:
        return error_response(status_of(error), for_client(str(error), index))

    @app.exception_handler(HTTPException)
    async def from_a_route(request: Request, error: HTTPException) -> Response:
        return error_response(error.status_code, error.detail, error.headers)

    @app.exception_handler(RoutingError)
    async def from_the_router(request: Request, error: RoutingError) -> Response:
        asked = f"{request.method} {request.scope['path']}"
        message = f"{asked}: {error.detail}. /openapi.json describes the routes."
        return error_response(error.status_code, message, error.headers)

    @app.exception_handler(RequestValidationError)
    async def from_validation(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        part, *names = first["loc"]
        if part == "body" and (not names or first["type"] == "json_invalid"):
            message = "The body must be a JSON object, sent with Content-Type: application/json."
            return error_response(400, message)
        name = ".".join(map(str, names))
        return error_response(400, f"Check `{name}` in the {part}: {first['msg']}.")

    @app.exception_handler(Exception)
    async def from_a_bug(request: Request, error: Exception) -> Response:
        return error_response(500, "The server failed. Its log has the cause.")
