"""The page, and what a monitor asks for."""

from pathlib import Path

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from fewvit.server.routes.common import ERRORS
from fewvit.server.service import Served

PAGE = Path(__file__).parent.parent / "page"

router = APIRouter(responses=ERRORS)


@router.head("/", include_in_schema=False)
@router.get("/", response_class=HTMLResponse, openapi_extra={"security": []})
def page() -> Response:
    """The page. Its files are under /static."""
    return HTMLResponse((PAGE / "index.html").read_bytes())


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz", openapi_extra={"security": []})
async def healthz() -> dict[str, str]:
    """Show that the server is alive."""
    return {"status": "ok"}


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(service: Served) -> Response:
    """Give the metrics as Prometheus text."""
    return Response(service.metrics.text(service.index.status()), media_type=CONTENT_TYPE_LATEST)
