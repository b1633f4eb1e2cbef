"""The images in a request. They stay in memory, and a file's name is only its caption."""

import io
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, NamedTuple

from fastapi import Depends, HTTPException, Request
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

import fewvit
from fewvit.server.errors import refusal, status_of
from fewvit.server.settings import Limits

UNNAMED = "-"  # As the command line calls standard input.
LONGEST_NAME = 255
LARGEST_SIDE = 768  # That an image is decoded for: its kept copy's.
WHOLE = 2**16  # As a side, it has any image decoded in full, as a scene may be.
HOW = "Send one image as the body, or several as multipart files named `images`."

_FILE = {"type": "string", "format": "binary"}


def _parts(name: str) -> dict[str, Any]:
    files = {name: {"type": "array", "items": _FILE}}
    return {"type": "object", "properties": files, "required": [name]}


IMAGES_IN_OPENAPI: dict[str, Any] = {
    "requestBody": {
        "required": True,
        "content": {
            "application/octet-stream": {"schema": _FILE},
            "multipart/form-data": {"schema": _parts("images")},
        },
    }
}
FILES_IN_OPENAPI: dict[str, Any] = {
    "requestBody": {
        "required": True,
        "content": {"multipart/form-data": {"schema": _parts("files")}},
    }
}


class Upload(NamedTuple):
    name: str | None
    content: bytes

    def open(self) -> io.BytesIO:
        file = io.BytesIO(self.content)
        file.name = self.name
        return file


class Problem(NamedTuple):
    """Why one image cannot be used."""

    name: str | None
    cause: str
    status: int = 400

    def __str__(self) -> str:
        return f"Cannot read {self.name or 'the image'}: {self.cause}."


class Inspection(NamedTuple):
    """What the headers of a request's images say, before any is decoded."""

    problems: dict[int, Problem]  # By place.
    usable: dict[int, Upload]
    is_large: bool  # Whether one of those must wait its turn.


def inspect(uploads: list[Upload], limits: Limits, side: int = LARGEST_SIDE) -> Inspection:
    problems, usable, largest = {}, {}, 0
    for place, upload in enumerate(uploads):
        try:
            largest = max(largest, decoded_pixels(upload.content, limits, side))
            usable[place] = upload
        except fewvit.FewvitError as error:
            problems[place] = Problem(upload.name, str(error), status_of(error))
    return Inspection(problems, usable, largest > limits.shared_pixels)


def decoded_pixels(image: bytes | Path, limits: Limits, side: int = LARGEST_SIDE) -> int:
    decoded = fewvit.count_pixels(image, at_least=side)
    if decoded > limits.decoded_pixels or fewvit.count_pixels(image) > limits.pixels:
        any_kind, jpeg = min(limits.decoded_pixels, limits.pixels) / 1e6, limits.pixels / 1e6
        raise refusal(
            "too large",
            f"over the limit of {any_kind:g} megapixels, which is half that for WebP and JPEG "
            f"2000, less for deep images, and {jpeg:g} for a JPEG of usual shape. Send a smaller "
            "copy",
        )
    return decoded


async def _uploads_of(request: Request) -> list[Upload]:
    try:
        if request.headers.get("content-type", "").lower().startswith("multipart/"):
            uploads = list(map(_with_caption, await _parts_of(request, "images")))
        else:
            uploads = [Upload(None, body)] if (body := await request.body()) else []
    except ClientDisconnect:
        raise HTTPException(400, "The client left before its body had arrived.") from None
    if not uploads:
        raise HTTPException(400, f"The request holds no image. {HOW}")
    return uploads


async def _files_of(request: Request) -> list[Upload]:
    if not request.headers.get("content-type", "").lower().startswith("multipart/"):
        raise HTTPException(400, "Send the files as multipart files named `files`.")
    return await _parts_of(request, "files")


def _with_caption(upload: Upload) -> Upload:
    name = PureWindowsPath(upload.name or "").name  # It splits at either kind of slash.
    return upload._replace(name=name[-LONGEST_NAME:] or None)


async def _parts_of(request: Request, name: str) -> list[Upload]:
    limits: Limits = request.app.state.service.settings.limits
    parser = MultiPartParser(request.headers, request.stream(), max_files=limits.images)
    parser.spool_max_size = limits.body_bytes  # Or a large part would go to a temporary file.
    try:
        form = await parser.parse()
    except MultiPartException as error:
        if error.message.startswith("Too many files"):
            cause = (
                f"The request is over the limit of {limits.images} images. Send fewer at a time."
            )
            raise HTTPException(413, cause) from None
        raise HTTPException(400, f"{error.message} {HOW}") from None
    uploads = []
    for field, part in form.multi_items():
        if field != name or isinstance(part, str):
            raise HTTPException(400, f"The part `{field}` is not a file named `{name}`. {HOW}")
        uploads.append(Upload(part.filename, await part.read()))
        await part.close()
    return uploads


Uploads = Annotated[list[Upload], Depends(_uploads_of)]
Files = Annotated[list[Upload], Depends(_files_of)]
