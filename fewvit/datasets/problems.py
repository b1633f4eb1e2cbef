"""What can be wrong with data, and the one place that decides whether to go on."""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from fewvit.errors import FewvitError, listing, log, plural

NAMED_IN_ERROR, NAMED_IN_REMARK, NAMED_WHEN_SKIPPED = 20, 5, 1000


class Grade(IntEnum):
    REMARK = 0  # Nothing is wrong, but the user should know.
    BAD_FILE = 1  # It stops a command, unless the files are to be skipped.
    BAD_LABEL = 2  # So does this, and it stops `check` too.
    FATAL = 3  # Leaving something out would not help.


class Cause(NamedTuple):
    noun: str
    why: str  # It follows the noun, in the singular or the plural.
    remedy: str = ""
    grade: Grade = Grade.BAD_FILE
    outcome: str = "Leaving out"  # What happens if the command goes on.


class Problem(NamedTuple):
    cause: Cause
    name: str  # Of the file, the row or the class.
    detail: str = ""
    image: Path | None = None  # That is left out for it, though it still belongs to the data.

    def __str__(self) -> str:
        return f"{self.name}: {self.detail}" if self.detail else self.name


UNREADABLE = Cause("image", "that cannot be read", "Replace or remove each")
DAMAGED_VIDEO = Cause("video", "that cannot be read in full", outcome="Found")


def problems_of(cause: Cause, names: Iterable[object]) -> list[Problem]:
    return [Problem(cause, str(name)) for name in names]


def worst(problems: Iterable[Problem]) -> Grade:
    return max((problem.cause.grade for problem in problems), default=Grade.REMARK)


def judge(problems: Sequence[Problem], strict: bool) -> None:
    """Stop with every cause, or else say what is left out."""
    if worst(problems) >= (Grade.BAD_FILE if strict else Grade.FATAL):
        raise refusal(problems)
    for warning in warnings_of(problems):
        log.warning(warning)


def refusal(problems: Sequence[Problem], may_skip: bool = True) -> FewvitError:
    paragraphs = [
        f"Found {_heading(cause, cases)}. {cause.remedy}:{_lines(cases, NAMED_IN_ERROR)}"
        for cause, cases in _by_cause(problems).items()
        if cause.grade
    ]
    if may_skip and worst(problems) < Grade.FATAL:
        paragraphs.append("To go on without these, add --skip-bad.")
    return FewvitError("\n".join(paragraphs))


def warnings_of(problems: Sequence[Problem]) -> list[str]:
    return [
        f"{cause.outcome} {_heading(cause, cases)}{cause.remedy and '. '}{cause.remedy}:"
        + _lines(cases, NAMED_WHEN_SKIPPED if cause.grade else NAMED_IN_REMARK)
        for cause, cases in _by_cause(problems).items()
    ]


def _by_cause(problems: Sequence[Problem]) -> dict[Cause, list[Problem]]:
    """The gravest come first."""
    groups: dict[Cause, list[Problem]] = {}
    for problem in sorted(dict.fromkeys(problems), key=lambda each: -each.cause.grade):
        groups.setdefault(problem.cause, []).append(problem)
    return groups


def _heading(cause: Cause, cases: Sequence[Problem]) -> str:
    return f"{plural(len(cases), cause.noun)} {cause.why}"


def _lines(cases: Sequence[Problem], most: int) -> str:
    return "\n  " + listing(cases, most, "\n  ")
