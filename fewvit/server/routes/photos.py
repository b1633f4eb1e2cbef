"""Listing, showing and editing enrolled photos."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from fewvit.server import schemas
from fewvit.server.routes.common import ERRORS, Json, Limit, Offset, PhotoId, giving, reported
from fewvit.server.service import Served
from fewvit.server.uploads import IMAGES_IN_OPENAPI, Uploads

router = APIRouter(prefix="/v1/photos", responses=ERRORS)


@router.get("", **giving(schemas.Photos))
def list_photos(
    service: Served,
    label: str | None = None,
    search: str = "",
    limit: Limit = 100,
    offset: Offset = 0,
) -> Json:
    """List the photos, or one class's, by id. `search` looks in their paths."""
    return service.index.photos(label=label, search=search, limit=limit, offset=offset)


@router.post("", openapi_extra=IMAGES_IN_OPENAPI, **giving(schemas.Added))
async def add_photos(service: Served, label: str, uploads: Uploads) -> Json:
    """Enrol images in a new or an existing class. `warnings` names any that cannot be read."""
    return reported(await service.add(label, uploads), "added")


@router.post("/move", **giving(schemas.Moved))
async def move_photos(service: Served, chosen: schemas.LabelledSelection) -> Json:
    """Move photos to a new or an existing class, as one edit."""
    return reported(await service.call("move", chosen.label, chosen.ids), "moved")


@router.post("/drop", **giving(schemas.Dropped))
async def drop_photos(service: Served, chosen: schemas.Selection) -> Json:
    """Take photos out, as one edit."""
    return reported(await service.call("drop", chosen.ids), "dropped")


@router.patch("/{id}", **giving(schemas.Moved))
async def move_photo(service: Served, id: PhotoId, to: schemas.Label) -> Json:
    """Move one photo to a new or an existing class."""
    return reported(await service.call("move", to.label, id), "moved")


@router.delete("/{id}", **giving(schemas.Dropped))
async def drop_photo(service: Served, id: PhotoId) -> Json:
    """Take one photo out."""
    return reported(await service.call("drop", id), "dropped")


@router.get(
    "/{id}/thumbnail", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}}
)
def thumbnail(
    service: Served, id: PhotoId, size: Annotated[int, Query(ge=1, le=1024)] = 96
) -> Response:
    """Show an enrolled or a collected photo, with sides of up to `size` pixels."""
    return Response(service.index.thumbnail(id, size=size), media_type="image/jpeg")
