"""Putting the routes, the page and the front together."""

import mimetypes

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles
from starlette.types import ASGIApp

import fewvit
from fewvit.server.errors import explain_errors
from fewvit.server.front import Front
from fewvit.server.routes import answers, classes, photos, site, upkeep
from fewvit.server.service import Service


def create_app(service: Service) -> ASGIApp:
    app = api()
    app.state.service = service
    mimetypes.add_type("text/javascript", ".js")  # Windows' registry may say otherwise.
    app.mount("/static", StaticFiles(directory=site.PAGE))
    explain_errors(app, service.settings.index)
    if service.settings.token:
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
    for routes in (answers, classes, photos, upkeep, site):
        app.include_router(routes.router)
    return app


def _declare_token(app: FastAPI) -> None:
    schema = app.openapi()
    schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    schema["security"] = [{"token": []}]
    app.openapi = lambda: schema  # type: ignore[method-assign]
