"""Naming photos, and the inbox of those that were in doubt."""

from typing import Annotated

from fastapi import APIRouter, Query

from fewvit.server import schemas
from fewvit.server.routes.common import ERRORS, Json, giving, reported
from fewvit.server.service import Served
from fewvit.server.uploads import IMAGES_IN_OPENAPI, Uploads

router = APIRouter(prefix="/v1", responses=ERRORS)


@router.post("/predict", openapi_extra=IMAGES_IN_OPENAPI, **giving(schemas.Answers))
async def predict(
    service: Served,
    uploads: Uploads,
    top: Annotated[int, Query(ge=1, le=1000)] = 5,
    neighbours: Annotated[int, Query(ge=0, le=100)] = 0,
    together: bool = False,
) -> Json:
    """Name each image. An unreadable one gets an `error`, and if all are, so does the request."""
    answers = await service.predict(uploads, top, neighbours, together)
    return {"results": [answer.to_json() for answer in answers]}


@router.get("/inbox", **giving(schemas.Inbox))
async def inbox(service: Served) -> Json:
    """List the collected photos in groups of look-alikes, the most useful to label first."""
    return {"groups": (await service.call("inbox")).value}


@router.post("/inbox/accept", **giving(schemas.Added))
async def accept(service: Served, chosen: schemas.LabelledSelection) -> Json:
    """Enrol photos of the inbox in a new or an existing class."""
    return reported(await service.call("accept", chosen.label, chosen.ids), "added")


@router.post("/inbox/discard", **giving(schemas.Dropped))
async def discard(service: Served, chosen: schemas.Selection) -> Json:
    """Take photos out of the inbox."""
    return reported(await service.call("discard", chosen.ids), "dropped")
