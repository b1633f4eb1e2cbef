"""Putting the server together, starting it, and ending it once its requests are answered."""

import logging
import mimetypes
import os
import signal
import socket
from contextlib import closing
from dataclasses import replace

import uvicorn
from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles
from starlette.types import ASGIApp

import fewvit
from fewvit.server import routes, scenes
from fewvit.server.errors import explain_errors
from fewvit.server.front import Front
from fewvit.server.guard import is_loopback, require_sound_tokens
from fewvit.server.service import Service
from fewvit.server.settings import PAGE, Settings

log = logging.getLogger("fewvit")


def serve(settings: Settings, host: str, port: int) -> None:
    settings = replace(settings, index=settings.index.absolute())
    if settings.read_only and settings.collect:
        raise fewvit.FewvitError("--collect writes to the index, so it cannot go with --read-only.")
    require_sound_tokens(settings)
    logging.getLogger("fewvit.progress").addHandler(logging.NullHandler())  # No bars in the log.
    with _bound(host, port, has_token=settings.needs_token) as listener:
        if not settings.read_only and not os.path.lexists(settings.index):
            log.info(
                f"There is no {settings.index}. Starting an empty index that keeps its photos."
            )
            fewvit.Index.create(settings.index, head=settings.head, device=settings.device)
        with closing(Service(settings)) as service:
            _run(service, listener)


def _bound(host: str, port: int, has_token: bool) -> socket.socket:
    """Take the port before the slow work, but let nobody connect until that is done."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP
        )[0]
        if not has_token and not is_loopback(str(address[0])):
            raise fewvit.FewvitError(
                f"Other machines could reach {host}, so it needs a token. Set FEWVIT_TOKEN to a "
                "long random text, or leave out --host."
            )
        listener = socket.socket(family, kind, protocol)
        if os.name == "posix":  # So that a restart need not wait for old connections to expire.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise fewvit.FewvitError(
            f"Cannot listen on {host} at port {port}: {error}. Choose another --host or --port."
        ) from None
    return listener


def _run(service: Service, listener: socket.socket) -> None:
    config = uvicorn.Config(
        create_app(service),
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,  # A query holds labels.
        proxy_headers=False,
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again when it has finished, which would skip our own cleaning up.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    listener.listen(config.backlog)
    host, port = listener.getsockname()[:2]
    host = f"[{host}]" if listener.family == socket.AF_INET6 else host
    log.info(f"Serving {service.settings.index.name} at http://{host}:{port}/ until Ctrl+C.")
    server.run([listener])


def create_app(service: Service) -> ASGIApp:
    app = api()
    app.state.service = service
    mimetypes.add_type("text/javascript", ".js")  # Windows' registry may say otherwise.
    app.mount("/static", StaticFiles(directory=PAGE))
    explain_errors(app, service.settings.index)
    if service.settings.needs_token:
        _declare_token(app)
    return Front(app, service.settings, service.admission, service.metrics)


def api() -> FastAPI:
    # FastAPI's own pages of documentation would load their scripts from another site.
    app = FastAPI(
        title="fewvit",
        version=fewvit.__version__,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.include_router(routes.router)
    app.include_router(scenes.router)
    return app


def _declare_token(app: FastAPI) -> None:
    schema = app.openapi()
    schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    schema["security"] = [{"token": []}]
    app.openapi = lambda: schema  # type: ignore[method-assign]
