"""The routes for scenes and their boxes."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from fewvit.server import schemas
from fewvit.server.routes import REFUSALS, Json, Limit, Offset, PhotoId, Reported, giving
from fewvit.server.service import Served
from fewvit.server.uploads import IMAGES_IN_OPENAPI, UNNAMED, Uploads

SIZE_HEADER = "Fewvit-Size"

router = APIRouter(prefix="/v1/scenes", responses=REFUSALS)


@router.get("", **giving(schemas.Scenes))
def list_scenes(service: Served, limit: Limit = 100, offset: Offset = 0) -> Json:
    """List the scenes by id, each with its boxes."""
    return service.index.scenes(limit=limit, offset=offset)


@router.post("", openapi_extra=IMAGES_IN_OPENAPI, **giving(schemas.AddedScenes))
async def add_scenes(service: Served, reported: Reported, uploads: Uploads) -> Json:
    """Keep images to draw boxes on."""
    return reported(await service.add_scenes(uploads), "ids")


@router.get("/{id}", **giving(schemas.Scene))
def get_scene(service: Served, id: PhotoId) -> Json:
    """Give one scene with its boxes."""
    return service.index.scenes(scene=id)["scenes"][0]


@router.patch("/{id}", **giving(schemas.Done))
async def edit_scene(
    service: Served, reported: Reported, id: PhotoId, change: schemas.SceneChange
) -> Json:
    """Add and drop boxes as one edit, or say whether the scene is empty."""
    return reported(await service.edit_scene(id, **change.model_dump()))


@router.get(
    "/{id}/picture", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}}
)
def scene_picture(
    service: Served, id: PhotoId, size: Annotated[int, Query(ge=1, le=4096)] = 1600
) -> Response:
    """Show a scene. The header Fewvit-Size has the width and height that its boxes refer to."""
    picture, (width, height) = service.index.scene_picture(id, size=size)
    return Response(picture, media_type="image/jpeg", headers={SIZE_HEADER: f"{width}x{height}"})


@router.get("/{id}/proposals", **giving(schemas.Detection))
async def propose(service: Served, id: PhotoId) -> Json:
    """Detect in a scene. This changes nothing."""
    return (await service.propose(id)).at(UNNAMED).to_json()
