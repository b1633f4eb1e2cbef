"""The index as a whole: its state, its health, undoing and tuning."""

from dataclasses import asdict

from fastapi import APIRouter

import fewvit
from fewvit.server import schemas
from fewvit.server.routes.common import ERRORS, Json, giving, reported
from fewvit.server.service import Served

router = APIRouter(prefix="/v1", responses=ERRORS)


@router.get("/status", **giving(schemas.Status))
def status(service: Served) -> Json:
    """Give the counts, the last edit, and what this server allows."""
    settings = service.settings
    return service.index.status() | {
        "name": settings.index.name,
        "read_only": settings.read_only,
        "collect": settings.collect,
        "limits": asdict(settings.limits),
    }


@router.post("/undo", **giving(schemas.Undone))
async def undo(service: Served, asked: schemas.Undoing | None = None) -> Json:
    """Take back the last edit."""
    return reported(await service.call("undo", edit=asked and asked.edit), "undone")


@router.get("/health", **giving(schemas.Health))
async def health(service: Served) -> Json:
    """Give the accuracy to expect, with the most confused pairs."""
    return (await service.in_worker(_health_of)).value


@router.get("/suspects", **giving(schemas.Suspects))
async def suspects(service: Served) -> Json:
    """List the photos that are likely to be in the wrong class."""
    return {"suspects": (await service.call("suspects")).value}


@router.get("/tuning")
async def tuning(service: Served) -> schemas.TuningState:
    """Say how this server's last tuning is going, or how it ended."""
    return service.tuner.state


@router.post("/tuning", status_code=202)
def start_tuning(
    service: Served, asked: schemas.TuningRequest | None = None
) -> schemas.TuningState:
    """Start `fewvit index rebuild --tune` in the background. It cannot be undone."""
    service.tuner.start(asked or schemas.TuningRequest())
    return service.tuner.state


@router.delete("/tuning")
def stop_tuning(service: Served) -> schemas.TuningState:
    """Stop the tuning. The next one goes on from there if the photos are the same."""
    service.tuner.stop()
    return service.tuner.state


def _health_of(index: fewvit.Index) -> Json:
    facts = index.info()
    return {key: facts[key] for key in schemas.Health.model_fields}
