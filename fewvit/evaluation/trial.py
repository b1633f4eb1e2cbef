"""One pass of test images through an index or a model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fewvit.datasets.examples import Example
from fewvit.datasets.reading import Data, load_examples, load_strangers
from fewvit.encoders.ensemble import Embedded, labelled
from fewvit.errors import FewvitError
from fewvit.evaluation.subject import Subject, subject_of
from fewvit.index import Index
from fewvit.results import Prediction

if TYPE_CHECKING:
    from fewvit.networks.model import Model

BATCH = 64


@dataclass(frozen=True)
class Case:
    image: Embedded
    prediction: Prediction
    familiarity: float

    @property
    def right(self) -> bool:
        return self.prediction.label == self.image.label


@dataclass(frozen=True)
class Trial:
    subject: Subject
    cases: list[Case]
    strangers: list[Case]
    missing: list[str]  # Test labels that the subject cannot answer with.
    unreadable: int

    @property
    def known(self) -> list[Case]:
        missing = set(self.missing)
        return [case for case in self.cases if case.image.label not in missing]


def run_trial(
    source: Index | Model, data: Data, unknown: Data | None, strict: bool, label_column: str | None
) -> Trial:
    if not isinstance(source, Index):
        if unknown is not None:
            raise FewvitError(
                "--unknown needs an index. Make one with `fewvit index build --model`."
            )
        source.require_reader()
    examples = load_examples(data, strict, label_column)
    others = load_strangers(unknown, strict, label_column)
    total = len(examples) + len(others)
    subject = subject_of(source, total)
    cases, strangers = (_cases(subject, part, strict) for part in (examples, others))
    missing = subject.cannot_answer({case.image.label for case in cases})
    return Trial(subject, cases, strangers, missing, total - len(cases) - len(strangers))


def _cases(subject: Subject, examples: list[Example], strict: bool) -> list[Case]:
    results = subject.ensemble.embed([example.image for example in examples])
    images, cases = list(labelled(examples, results, strict)), []
    for start in range(0, len(images), BATCH):
        batch = images[start : start + BATCH]
        answers = subject.answers(batch, top=5)
        cases += [Case(image, *answer) for image, answer in zip(batch, answers, strict=True)]
    return cases
