"""An index or a model, behind the one face that evaluation needs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fewvit.answering.live import Job
from fewvit.calibration.calibration import Calibration
from fewvit.encoders.encoder import MAIN
from fewvit.encoders.ensemble import Embedded
from fewvit.errors import FewvitError
from fewvit.files import PathLike
from fewvit.heads import registry
from fewvit.heads.memory import project
from fewvit.heads.registry import HeadLike
from fewvit.index import Index
from fewvit.results import Answer
from fewvit.store.exposure import read_exposure
from fewvit.store.reader import Reader

if TYPE_CHECKING:
    from fewvit.networks.model import Model


def open_either(source: Index | Model | PathLike, head: HeadLike, device: str) -> Index | Model:
    """Open a path: a file is an index, and a folder is a model."""
    if not isinstance(source, str | os.PathLike):
        if head is not None:
            registry.find(head)
        return source
    if not Path(source).exists():
        raise FewvitError(
            f"There is no index or model {source}. Make one with `fewvit index build`."
        )
    if not Path(source).is_dir():
        return Index(source, head=head, device=device)
    from fewvit.networks.model import Model

    return Model.load(source, head=head, device=device)


class Shown(NamedTuple):
    """An enrolled photo, as a picture or a page shows it."""

    path: str
    label: str
    thumbnail: bytes | None


class ModelSubject:
    """A model has no enrolled images, and no notion of unknown."""

    def __init__(self, model: Model, images: int) -> None:
        self.model = model
        self.ensemble = model.ensemble(cached=images > 1)  # One is not worth hashing the weights.

    def answers(self, images: Sequence[Embedded], top: int) -> list[Answer]:
        predictions = (self.model.answer(image, top) for image in images)
        return [Answer(prediction, prediction.confidence) for prediction in predictions]

    def cannot_answer(self, labels: set[str]) -> list[str]:
        """Return the labels that no answer could ever be."""

        reading = self.model.require_reader()
        positions, symbols = reading.logits.shape[1], set(reading.symbols)
        if positions == 1:
            return sorted(labels - symbols)
        return sorted(name for name in labels if len(name) > positions or not symbols >= set(name))

    def training(self) -> tuple[list[str], list[str]]:
        """Return the labels that the model trained on, and its images' short hashes."""
        return [*self.model.labels, *self.model.earlier_labels], self.model.trained_on

    def metrics(self, predicted: Sequence[str], actual: Sequence[str]) -> dict[str, Any]:
        return self.model.head.metrics(predicted, actual)

    def neighbours(self, image: Embedded, count: int) -> list[Shown]:
        return []

    def project(self, vectors: np.ndarray) -> np.ndarray:
        return vectors


class IndexSubject:
    """An index, for a job of so many images."""

    def __init__(self, index: Index, images: int) -> None:
        self._live = index._live
        self._job = Job(self._live, images)
        self.ensemble = self._job.ensemble

    @property
    def model(self) -> Model:
        """The main encoder, in torch."""
        from fewvit.networks.model import unpack

        with self._reading() as reader:
            saved = reader.saved(MAIN)
        return unpack(saved)

    @property
    def calibration(self) -> Calibration:
        return self._job.snapshot.manifest.calibration

    def answers(self, images: Sequence[Embedded], top: int) -> list[Answer]:
        return self._job.answers(images, top)

    def cannot_answer(self, labels: set[str]) -> list[str]:
        return sorted(labels - self.labels())

    def training(self) -> tuple[list[str], list[str]]:
        with self._reading() as reader:
            model, photos = reader.description(MAIN), read_exposure(reader).trained_on
        return model["labels"] + model.get("earlier_labels", []), list(photos)

    def metrics(self, predicted: Sequence[str], actual: Sequence[str]) -> dict[str, Any]:
        return {}

    def neighbours(self, image: Embedded, count: int) -> list[Shown]:
        found = self._job.ask(lambda snapshot: snapshot.neighbours(image, count))
        with self._reading() as reader:
            return [Shown(photo.path, label, reader.thumbnail(photo)) for photo, label in found]

    def project(self, vectors: np.ndarray) -> np.ndarray:
        return project(self._job.snapshot.search.memory, vectors)

    def labels(self) -> set[str]:
        with self._reading() as reader:
            return {row.label for row in reader.classes()}

    def repeats(self, hashes: set[str]) -> dict[str, set[str]]:
        """Find which of some images are enrolled, and which it was calibrated on."""
        with self._reading() as reader:
            return {
                "enrolled": {content for content in hashes if reader.photos_with(content)},
                "calibration": hashes & {probe.hash for probe in reader.photos("calibration")},
            }

    def _reading(self) -> AbstractContextManager[Reader]:
        return self._live.reading(self._job.snapshot.manifest.build)


Subject = ModelSubject | IndexSubject


def subject_of(source: Index | Model, images: int) -> Subject:
    return (
        IndexSubject(source, images) if isinstance(source, Index) else ModelSubject(source, images)
    )
