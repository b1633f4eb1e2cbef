"""Listing and editing classes."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query

from fewvit.server import schemas
from fewvit.server.routes.common import ERRORS, Json, Limit, Offset, giving, reported
from fewvit.server.service import Served

router = APIRouter(prefix="/v1/classes", responses=ERRORS)


@router.get("", **giving(schemas.Classes))
def list_classes(
    service: Served,
    search: str = "",
    label: str | None = None,
    fewer_than: Annotated[int | None, Query(ge=0, le=schemas.LARGEST_ID)] = None,
    samples: Annotated[int, Query(ge=0, le=10)] = 0,
    limit: Limit = 100,
    offset: Offset = 0,
) -> Json:
    """List classes by label. `search` looks in labels and data, and `fewer_than` counts photos."""
    return service.index.classes(
        search=search,
        label=label,
        fewer_than=fewer_than,
        samples=samples,
        limit=limit,
        offset=offset,
    )


@router.patch("", **giving(schemas.Done))
async def change_class(service: Served, label: str, change: schemas.ClassChange) -> Json:
    """Rename a class, or set some of its data."""
    if (change.label is None) == (change.data is None):
        raise HTTPException(400, "Give either a new `label` or some `data`.")
    if change.label is not None:
        return reported(await service.call("rename", label, change.label))
    return reported(await service.call("set", label, change.data))


@router.delete("", **giving(schemas.Done))
async def remove_class(service: Served, label: str) -> Json:
    """Remove a class with its photos."""
    return reported(await service.call("remove", label))


@router.post("/merge", **giving(schemas.Done))
async def merge_classes(service: Served, merger: schemas.Merger) -> Json:
    """Move all of the class `source` into the class `target`."""
    return reported(await service.call("merge", merger.source, merger.target))
