"""One pass of test images through an index or a model."""

from dataclasses import dataclass

from fewvit.answers import Prediction
from fewvit.data.dataset import Data, load_examples, load_strangers
from fewvit.errors import FewvitError
from fewvit.runtime.embedding import Embedded, stream_examples
from fewvit.tools.subject import Subject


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
    cases: list[Case]
    strangers: list[Case]
    missing: list[str]  # Test labels that the subject cannot answer with.
    unreadable: int

    @property
    def known(self) -> list[Case]:
        missing = set(self.missing)
        return [case for case in self.cases if case.image.label not in missing]


def run_trial(subject: Subject, data: Data, unknown: Data | None, strict: bool) -> Trial:
    if unknown is not None and not subject.view:
        raise FewvitError("--unknown needs an index. Make one with `fewvit index build --model`.")
    examples = load_examples(data, strict)
    others = load_strangers(unknown, strict)
    embedder = subject.embedder(len(examples) + len(others))
    cases, strangers = (
        [Case(image, *subject.judge(image, 5)) for image in stream_examples(embedder, part, strict)]
        for part in (examples, others)
    )
    missing = subject.cannot_answer({case.image.label for case in cases})
    return Trial(
        cases, strangers, missing, len(examples) + len(others) - len(cases) - len(strangers)
    )
