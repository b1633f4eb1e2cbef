"""The images in a request. They stay in memory, and a file's name is only its caption."""

import io
from pathlib import PureWindowsPath
from typing import Annotated, Any, NamedTuple

from fastapi import Depends, HTTPException, Request
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

import fewvit
from fewvit.server.errors import status_of
from fewvit.server.settings import Limits

UNNAMED = "-"  # As the command line calls standard input.
LONGEST_NAME = 255
HOW = "Send one image as the body, or several as multipart files named `images`."

_FILE = {"type": "string", "format": "binary"}
_FILES = {"type": "object", "properties": {"images": {"type": "array", "items": _FILE}}}
IMAGES_IN_OPENAPI: dict[str, Any] = {
    "requestBody": {
        "required": True,
        "content": {
            "application/octet-stream": {"schema": _FILE},
            "multipart/form-data": {"schema": _FILES | {"required": ["images"]}},
        },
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


def problem_with(upload: Upload, limits: Limits) -> Problem | None:
    """Judge it by its header, without decoding it."""
    try:
        pixels = fewvit.count_pixels(upload.content)
    except fewvit.FewvitError as error:
        return Problem(upload.name, str(error), status_of(error))
    if pixels > limits.pixels:
        cause = f"over the limit of {limits.pixels / 1e6:g} megapixels. Send a smaller copy"
        return Problem(upload.name, cause, 413)
    return None


def refusal_of(problems: list[Problem]) -> HTTPException:
    """For a request in which no image can be used."""
    return HTTPException(min(each.status for each in problems), "\n".join(map(str, problems)))


async def _uploads_of(request: Request) -> list[Upload]:
    limits: Limits = request.app.state.service.settings.limits
    try:
        if request.headers.get("content-type", "").lower().startswith("multipart/"):
            uploads = await _parts_of(request, limits)
        else:
            uploads = [Upload(None, body)] if (body := await request.body()) else []
    except ClientDisconnect:
        raise HTTPException(400, "The client left before its body had arrived.") from None
    if not uploads:
        raise HTTPException(400, f"The request holds no image. {HOW}")
    return uploads


async def _parts_of(request: Request, limits: Limits) -> list[Upload]:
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
        if field != "images" or isinstance(part, str):
            raise HTTPException(400, f"The part `{field}` is not a file named `images`. {HOW}")
        name = PureWindowsPath(part.filename or "").name  # It splits at either kind of slash.
        uploads.append(Upload(name[-LONGEST_NAME:] or None, await part.read()))
        await part.close()
    return uploads


Uploads = Annotated[list[Upload], Depends(_uploads_of)]
