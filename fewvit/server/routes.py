"""The routes. A label holds slashes, so it travels in a query or a body, never in a path."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import PurePath
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

import fewvit
from fewvit.server import batches, schemas
from fewvit.server.guard import only_gets_answers
from fewvit.server.schemas import LARGEST_ID, Error
from fewvit.server.service import Served, Service
from fewvit.server.settings import PAGE
from fewvit.server.uploads import FILES_IN_OPENAPI, IMAGES_IN_OPENAPI, Files, Uploads
from fewvit.server.worker import Outcome

Json = dict[str, Any]
Limit = Annotated[int, Query(ge=0, le=10_000)]
Offset = Annotated[int, Query(ge=0, le=LARGEST_ID)]
PhotoId = Annotated[int, Path(ge=-LARGEST_ID, le=LARGEST_ID)]
EDIT_HEADER = "Fewvit-Edit"  # The id of the edit that a request made, for /v1/undo.
OF_PHOTOS = ("nearest", "neighbours")  # The keys of an answer that name enrolled photos.
_ERROR = {"application/json": {"schema": Error.model_json_schema()}}
REFUSALS: dict[int | str, Json] = {"4XX": {"description": "A refusal.", "content": _ERROR}}

router = APIRouter(responses=REFUSALS)


def giving(model: type) -> Json:
    """A route's options. A key that was not set stays out, as it does on the command line."""
    return {"response_model": model, "response_model_exclude_unset": True}


async def _reporter(response: Response) -> Callable[..., Json]:
    def reported(outcome: Outcome, key: str | None = None) -> Json:
        if outcome.edit is not None:
            response.headers[EDIT_HEADER] = str(outcome.edit)
        warnings = {"warnings": outcome.warnings} if outcome.warnings else {}
        return ({key: outcome.value} if key else {}) | warnings

    return reported


Reported = Annotated[Callable[..., Json], Depends(_reporter)]


@router.post("/v1/predict", openapi_extra=IMAGES_IN_OPENAPI, **giving(schemas.Answers))
async def predict(
    request: Request,
    service: Served,
    uploads: Uploads,
    top: Annotated[int, Query(ge=1, le=1000)] = 5,
    neighbours: Annotated[int, Query(ge=0, le=100)] = 0,
    together: bool = False,
    heat: bool = False,
) -> Json:
    """Name each image. An unreadable one gets an `error`, and if all are, so does the request.

    If the index inspects, `heat` adds each image's heat map.
    """
    answers = await service.predict(uploads, top, neighbours, together)
    return {"results": [_for_client(answer.to_json(heat), request, service) for answer in answers]}


@router.post("/v1/detect", openapi_extra=IMAGES_IN_OPENAPI, **giving(schemas.Detections))
async def detect(
    request: Request,
    service: Served,
    uploads: Uploads,
    top: Annotated[int, Query(ge=1, le=100)] = 5,
    min_score: Annotated[float | None, Query(ge=0, le=1)] = None,
) -> Json:
    """Find, name and count the objects in each image. Errors are as for /v1/predict."""
    found = await service.detect(uploads, top, min_score)
    return {"results": [_for_client(each.to_json(), request, service) for each in found]}


def _for_client(answer: Json, request: Request, service: Service) -> Json:
    if "objects" in answer:
        answer["objects"] = [_for_client(each, request, service) for each in answer["objects"]]
    hidden = OF_PHOTOS if only_gets_answers(request, service.settings) else ()
    return {key: value for key, value in answer.items() if key not in hidden}


@router.get("/v1/inbox", **giving(schemas.Inbox))
async def inbox(service: Served) -> Json:
    """List the collected photos in groups of look-alikes, the most useful to label first."""
    return {"groups": (await service.call("inbox")).value}


@router.post("/v1/inbox/accept", **giving(schemas.Added))
async def accept(service: Served, reported: Reported, chosen: schemas.LabelledSelection) -> Json:
    """Enrol photos of the inbox in a new or an existing class."""
    return reported(await service.call("accept", chosen.label, chosen.ids), "added")


@router.post("/v1/inbox/discard", **giving(schemas.Dropped))
async def discard(service: Served, reported: Reported, chosen: schemas.Selection) -> Json:
    """Take photos out of the inbox."""
    return reported(await service.call("discard", chosen.ids), "dropped")


@router.post("/v1/inbox/learn", **giving(schemas.Added))
async def learn_from_inbox(service: Served, reported: Reported) -> Json:
    """Add the collected photos to the unlabelled ones. They stay in the inbox too."""
    return reported(await service.call("learn_from_inbox"), "added")


@router.post("/v1/unlabelled", openapi_extra=IMAGES_IN_OPENAPI, **giving(schemas.Added))
async def add_unlabelled(
    service: Served, reported: Reported, uploads: Uploads, upload: str | None = None
) -> Json:
    """Add images to the pile that the index learns from. Otherwise it is as /v1/photos."""
    return reported(await service.add(None, uploads, upload), "added")


@router.delete("/v1/unlabelled", **giving(schemas.Dropped))
async def drop_unlabelled(service: Served, reported: Reported) -> Json:
    """Take out the whole pile."""
    return reported(await service.call("drop_unlabelled"), "dropped")


@router.get("/v1/classes", **giving(schemas.Classes))
def list_classes(
    service: Served,
    search: str = "",
    label: str | None = None,
    fewer_than: Annotated[int | None, Query(ge=0, le=LARGEST_ID)] = None,
    samples: Annotated[int, Query(ge=0, le=10)] = 0,
    limit: Limit = 100,
    offset: Offset = 0,
) -> Json:
    """List classes by label. `search` looks in labels and data, and `fewer_than` counts photos."""
    page: Json = {"search": search, "limit": limit, "offset": offset}
    return service.index.classes(label=label, fewer_than=fewer_than, samples=samples, **page)


@router.patch("/v1/classes", **giving(schemas.Done))
async def change_class(
    service: Served, reported: Reported, label: str, change: schemas.ClassChange
) -> Json:
    """Rename a class, or set some of its data."""
    if (change.label is None) == (change.data is None):
        raise HTTPException(400, "Give either a new `label` or some `data`.")
    if change.label is not None:
        return reported(await service.call("rename", label, change.label))
    return reported(await service.call("set", label, change.data))


@router.delete("/v1/classes", **giving(schemas.Done))
async def remove_class(service: Served, reported: Reported, label: str) -> Json:
    """Remove a class with its photos."""
    return reported(await service.call("remove", label))


@router.post("/v1/classes/merge", **giving(schemas.Done))
async def merge_classes(service: Served, reported: Reported, merger: schemas.Merger) -> Json:
    """Move all of the class `source` into the class `target`."""
    return reported(await service.call("merge", merger.source, merger.target))


@router.get("/v1/photos", **giving(schemas.Photos))
def list_photos(
    service: Served,
    label: str | None = None,
    search: str = "",
    limit: Limit = 100,
    offset: Offset = 0,
) -> Json:
    """List the photos, or one class's, by id. `search` looks in their paths."""
    return service.index.photos(label=label, search=search, limit=limit, offset=offset)


@router.post("/v1/photos", openapi_extra=IMAGES_IN_OPENAPI, **giving(schemas.Added))
async def add_photos(
    service: Served, reported: Reported, label: str, uploads: Uploads, upload: str | None = None
) -> Json:
    """Enrol images in a new or an existing class. `warnings` names any that cannot be read.

    As part of an `upload`, they wait for its end, and none is `added` yet.
    """
    return reported(await service.add(label, uploads, upload), "added")


@router.post("/v1/uploads", **giving(schemas.Begun))
async def begin_upload(service: Served, reported: Reported, plan: schemas.Labels) -> Json:
    """Start one edit that takes several requests. It follows these classes if they are renamed."""
    return reported(await service.in_worker(partial(batches.begin, plan.labels)), "upload")


@router.post("/v1/uploads/{upload}/files", openapi_extra=FILES_IN_OPENAPI, **giving(schemas.Done))
async def add_files(service: Served, upload: str, files: Files) -> Json:
    """Take files of a folder, or a zip. Each is named by its percent-encoded path.

    A file whose name comes again is continued, so a large one can go in parts.
    """
    await service.take_files(upload, files)
    return {}


@router.post("/v1/uploads/{upload}/plan", **giving(schemas.Plan))
async def plan_upload(service: Served, upload: str, how: schemas.Reading | None = None) -> Json:
    """Read the files as `fewvit index build` would, and say what they hold."""
    return await service.plan(upload, how.label_column if how else None)


@router.post("/v1/uploads/{upload}/next", **giving(schemas.Left))
async def embed_next(
    service: Served, reported: Reported, upload: str, how: schemas.Skipping | None = None
) -> Json:
    """Add the next few photos of the plan to the upload. Repeat until none is `left`."""
    return reported(await service.embed_next(upload, bool(how and how.skip_bad)), "left")


@router.post("/v1/uploads/{upload}", **giving(schemas.Added))
async def finish_upload(service: Served, reported: Reported, upload: str) -> Json:
    """Enrol all the images of an upload."""
    service.drop_folder(upload)
    return reported(await service.in_worker(partial(batches.finish, upload)), "added")


@router.delete("/v1/uploads/{upload}", **giving(schemas.Done))
async def cancel_upload(service: Served, reported: Reported, upload: str) -> Json:
    """End an upload, and enrol nothing."""
    service.drop_folder(upload)
    return reported(await service.in_worker(partial(batches.cancel, upload)))


@router.post("/v1/photos/move", **giving(schemas.Moved))
async def move_photos(
    service: Served, reported: Reported, chosen: schemas.LabelledSelection
) -> Json:
    """Move photos to a new or an existing class, as one edit."""
    return reported(await service.call("move", chosen.label, chosen.ids), "moved")


@router.post("/v1/photos/drop", **giving(schemas.Dropped))
async def drop_photos(service: Served, reported: Reported, chosen: schemas.Selection) -> Json:
    """Take photos out, as one edit."""
    return reported(await service.call("drop", chosen.ids), "dropped")


@router.patch("/v1/photos/{id}", **giving(schemas.Moved))
async def move_photo(service: Served, reported: Reported, id: PhotoId, to: schemas.Label) -> Json:
    """Move one photo to a new or an existing class."""
    return reported(await service.call("move", to.label, id), "moved")


@router.delete("/v1/photos/{id}", **giving(schemas.Dropped))
async def drop_photo(service: Served, reported: Reported, id: PhotoId) -> Json:
    """Take one photo out, or one scene with its boxes."""
    return reported(await service.call("drop", id), "dropped")


@router.get(
    "/v1/photos/{id}/thumbnail",
    response_class=Response,
    responses={200: {"content": {"image/jpeg": {}}}},
)
def thumbnail(
    service: Served, id: PhotoId, size: Annotated[int, Query(ge=1, le=1024)] = 96
) -> Response:
    """Show an enrolled or a collected photo, with sides of up to `size` pixels."""
    return Response(service.index.thumbnail(id, size=size), media_type="image/jpeg")


@router.get("/v1/status", **giving(schemas.Status))
def status(service: Served) -> Json:
    """Give the counts, the last edit, and what this server allows."""
    settings = service.settings
    return service.index.status() | {
        "name": settings.index.name,
        "read_only": settings.read_only,
        "collect": settings.collect,
        "limits": asdict(settings.limits),
    }


@router.post("/v1/undo", **giving(schemas.Undone))
async def undo(service: Served, reported: Reported, asked: schemas.Undoing | None = None) -> Json:
    """Take back the last edit."""
    return reported(await service.call("undo", edit=asked and asked.edit), "undone")


@router.get("/v1/health", **giving(schemas.Health))
async def health(service: Served) -> Json:
    """Give the accuracy to expect, with the most confused pairs."""
    facts = (await service.in_worker(_health_of)).value
    advice = facts["why_no_estimate"] or facts["estimate"]["next_step"]
    if inspection := facts["inspection"]:
        inspection["advice"] = list(map(service.worded, inspection["advice"]))
    return facts | {"advice": service.worded(advice)}


@router.get("/v1/suspects", **giving(schemas.Suspects))
async def suspects(service: Served) -> Json:
    """List the photos that are likely to be in the wrong class."""
    return {"suspects": (await service.call("suspects")).value}


@router.get("/v1/tuning")
async def tuning(service: Served) -> schemas.TuningState:
    """Say how this server's last tuning is going, or how it ended."""
    return service.tuner.state


@router.get("/v1/tuning/check", **giving(schemas.Done))
async def check_tuning(service: Served, reported: Reported) -> Json:
    """Refuse if a tuning could not run, and give `warnings` of what it could not carry over."""
    return reported(await service.call("check_rebuild"))


@router.post("/v1/tuning", status_code=202)
def start_tuning(
    service: Served, asked: schemas.TuningRequest | None = None
) -> schemas.TuningState:
    """Start `fewvit index rebuild` in the background, with --tune or else for the finder."""
    service.tuner.start(asked or schemas.TuningRequest())
    return service.tuner.state


@router.delete("/v1/tuning")
def stop_tuning(service: Served) -> schemas.TuningState:
    """Stop the tuning. The next one goes on from there if the photos are the same."""
    service.tuner.stop()
    return service.tuner.state


def _health_of(index: fewvit.Index) -> Json:
    facts = index.info()
    for record in filter(None, (facts, facts["inspection"])):
        if (backbone := PurePath(record["backbone"])).is_absolute():
            record["backbone"] = backbone.name
    return {key: facts[key] for key in schemas.Health.model_fields if key in facts}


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
