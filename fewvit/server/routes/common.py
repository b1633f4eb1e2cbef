"""What several routes take or give."""

from typing import Annotated, Any

from fastapi import Path, Query

from fewvit.server.schemas import LARGEST_ID, Error
from fewvit.server.worker import Outcome

Json = dict[str, Any]
Limit = Annotated[int, Query(ge=0, le=10_000)]
Offset = Annotated[int, Query(ge=0, le=LARGEST_ID)]
PhotoId = Annotated[int, Path(ge=-LARGEST_ID, le=LARGEST_ID)]
_REFUSAL = {"application/json": {"schema": Error.model_json_schema()}}
ERRORS: dict[int | str, Json] = {"4XX": {"description": "A refusal.", "content": _REFUSAL}}


def giving(model: type) -> Json:
    """A route's options. A key that was not set stays out, as it does on the command line."""
    return {"response_model": model, "response_model_exclude_unset": True}


def reported(outcome: Outcome, key: str | None = None) -> Json:
    warnings = {"warnings": outcome.warnings} if outcome.warnings else {}
    return ({key: outcome.value} if key else {}) | warnings
