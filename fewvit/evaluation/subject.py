"""An index or a model under test, and its answers to labelled images."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Union

import numpy as np

import fewvit
from fewvit.answering.live import Job
from fewvit.calibration.calibration import Calibration
from fewvit.datasets.examples import Example
from fewvit.datasets.inputs import Report
from fewvit.datasets.parts import load_parts
from fewvit.datasets.paths import root_of, shown_path
from fewvit.datasets.problems import UNREADABLE, judge
from fewvit.datasets.reading import TESTING, Data, load_data, load_strangers
from fewvit.encoders.encoder import MAIN
from fewvit.encoders.ensemble import Embedded, labelled
from fewvit.errors import FewvitError
from fewvit.evaluation.scenes import SceneTest
from fewvit.files import PathLike
from fewvit.heads import registry
from fewvit.heads.memory import project
from fewvit.heads.registry import HeadLike
from fewvit.index import Index
from fewvit.results import Answer, Prediction
from fewvit.store.memories import read_exposure
from fewvit.store.reader import Reader

BATCH = 64

Opened = Union[Index, "fewvit.Model"]
Source = Union[Opened, PathLike]  # noqa: UP007


def open_either(source: Source, head: HeadLike, device: str) -> Opened:
    """Open a path: a file is an index, and a folder is a model."""
    if not isinstance(source, str | os.PathLike):
        if head is not None:
            registry.find(head)
        return source
    if not Path(source).exists():
        raise FewvitError(
            f"There is no index or model {source}. Make one with `fewvit index build`."
        )
    return (fewvit.Model.load if Path(source).is_dir() else Index)(source, head=head, device=device)


class Shown(NamedTuple):
    """An enrolled photo, as a picture or a page shows it."""

    path: str
    label: str
    thumbnail: bytes | None


class ModelSubject:
    """A model has no enrolled images, and no notion of unknown."""

    def __init__(self, model: "fewvit.Model", images: int) -> None:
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
    def model(self) -> "fewvit.Model":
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
            return {row.label for row in reader.answering_classes()}

    def repeats(self, hashes: set[str]) -> dict[str, set[str]]:
        """Find which of some images are enrolled, calibrated on, or in its pile."""
        with self._reading() as reader:
            return {
                "enrolled": {content for content in hashes if reader.photos_with(content)},
                "calibration": hashes & {probe.hash for probe in reader.photos("calibration")},
                "unlabelled": hashes & {photo.hash for photo in reader.photos("unlabelled")},
            }

    def _reading(self) -> AbstractContextManager[Reader]:
        return self._live.reading(self._job.snapshot.manifest.build)


Subject = ModelSubject | IndexSubject


def subject_of(source: Opened, images: int) -> Subject:
    if isinstance(source, Index):
        return IndexSubject(source, images)
    return ModelSubject(source, images)


@dataclass(frozen=True)
class Case:
    image: Embedded
    prediction: Prediction
    certainty: float

    @property
    def familiarity(self) -> float:
        return self.prediction.familiarity or 0.0

    @property
    def right(self) -> bool:
        return self.prediction.label == self.image.label


@dataclass(frozen=True)
class Test:
    subject: Subject
    cases: list[Case]
    strangers: list[Case]
    missing: list[str]  # Test labels that the subject cannot answer with.
    unreadable: int
    root: Path | None  # Of the test data.
    scenes: SceneTest | None  # If the data has boxes, and the subject a finder.

    def path_of(self, case: Case) -> str:
        """Return as much of it as a report may show."""
        return shown_path(case.image.path, self.root, case.image.label) if case.image.path else ""

    def path_of_scene(self, file: Path) -> str:
        return shown_path(str(file), self.root, "")

    @property
    def inspects(self) -> bool:
        return self.subject.ensemble.patch_engine is not None

    @property
    def marked(self) -> list[tuple[Case, bool]]:
        """Every case, with whether its label is wrong. A stranger's always is."""
        return [*((c, not c.right) for c in self.cases), *((c, True) for c in self.strangers)]

    @property
    def known(self) -> list[Case]:
        missing = set(self.missing)
        return [case for case in self.cases if case.image.label not in missing]


def run_test(
    source: Opened, data: Data, unknown: Data | None, strict: bool, label_column: str | None
) -> Test:
    if not isinstance(source, Index):
        if unknown is not None:
            raise FewvitError(
                "--unknown needs an index. Make one with `fewvit index build --model`."
            )
        source.require_reader()
    if isinstance(source, Index) and source.status()["inspects"]:
        labels = source.info()["classes"]
        own, unfamiliar = load_parts(data, unknown, label_column, TESTING, labels)
    else:
        own = load_data(data, label_column, TESTING)
        unfamiliar = load_strangers(unknown, label_column)
    judge(problems := own.problems + unfamiliar.problems, strict)
    examples, others, report = own.examples, unfamiliar.examples, partial(judge, strict=strict)
    total = len(examples) + len(others)
    subject = subject_of(source, total)
    cases, strangers = (_cases(subject, part, report) for part in (examples, others))
    missing = subject.cannot_answer({case.image.label for case in cases})
    unreadable = total - len(cases) - len(strangers) + sum(p.cause == UNREADABLE for p in problems)
    scenes = None
    if isinstance(source, Index) and source._live.manifest().finder and own.has_boxes:
        scenes = SceneTest(source, own)
    return Test(subject, cases, strangers, missing, unreadable, root_of(data), scenes)


def _cases(subject: Subject, examples: list[Example], report: Report) -> list[Case]:
    results = subject.ensemble.embed([example.image for example in examples])
    images, cases = labelled(examples, results, report), []
    while batch := list(islice(images, BATCH)):
        answers = zip(batch, subject.answers(batch, top=5), strict=True)
        cases += [Case(replace(image, patches=None), *answer) for image, answer in answers]
    return cases
