"""What `/metrics` reports. No label of a class appears in it."""

from collections.abc import Iterable, Mapping
from http import HTTPMethod
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from starlette.types import Scope

from fewvit import Detection, Prediction
from fewvit.server.admission import Admission


class Metrics:
    def __init__(self, admission: Admission) -> None:
        self._admission, self._registry = admission, CollectorRegistry()
        ProcessCollector(registry=self._registry)
        own: dict[str, Any] = {"namespace": "fewvit", "registry": self._registry}
        self._requests = Counter("requests", "Requests.", ["method", "route", "status"], **own)
        self._seconds = Histogram("request_seconds", "Time to answer.", ["method", "route"], **own)
        self._images = Counter("predictions", "Images, by their answer.", ["outcome"], **own)
        self._queued = Gauge("queued_requests", "Unfinished requests.", ["queue"], **own)
        self._holds = Gauge("index_size", "Classes, images and the inbox.", ["of"], **own)

    def count_request(self, scope: Scope, status: int, seconds: float) -> None:
        """A client can make up paths and methods, so only known ones get a series."""
        route = getattr(scope.get("route"), "path", "other")
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
        self._requests.labels(method, route, status).inc()
        self._seconds.labels(method, route).observe(seconds)

    def count_predictions(self, answers: Iterable[Prediction | Detection]) -> None:
        for answer in answers:
            outcome = "named"
            if isinstance(answer, Prediction) and (answer.unknown or answer.sure is False):
                outcome = "unknown" if answer.unknown else "unsure"
            self._images.labels("unreadable" if answer.error else outcome).inc()

    def text(self, status: Mapping[str, Any]) -> bytes:
        admission = self._admission
        for queue in (admission.predictions, admission.edits, admission.reads):
            self._queued.labels(queue.name).set(queue.requests)
        for part in ("classes", "images", "inbox"):
            self._holds.labels(part).set(status[part])
        return generate_latest(self._registry)
