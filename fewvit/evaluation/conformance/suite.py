"""The conformance suite: every rule that a head must keep, and how a broken one is reported."""

import copy
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fewvit.errors import FewvitError, first_line, log
from fewvit.evaluation.conformance.bench import Bench, BrokenRuleError
from fewvit.evaluation.conformance.rules import RULES
from fewvit.heads.calls import WrongReturnError, seeded
from fewvit.heads.contract import Head
from fewvit.heads.registry import fault_in_head

REPEATED = "stopped by the same fault as"


def run_rules(head: str | type[Head], **options: Any) -> dict[str, str | None]:
    """Return each rule's problem, or None where it holds. A bug is spelled out only once."""
    bench, results = Bench(head, options), dict[str, str | None]()
    first_stopped: dict[str, str] = {}  # A rule, by where its fault lies.
    for name, rule in RULES.items():
        try:
            with seeded(0), _quiet():
                rule(copy.deepcopy(bench))
            results[name] = None
        except BrokenRuleError as error:
            results[name] = str(error)
        except Exception as error:  # A head may fail in any way.
            fault = _describe(error)
            first = first_stopped.setdefault(_without_details(fault), name)
            results[name] = fault if first == name else f'{REPEATED} "{first}"'
    return results


def broken_rules(results: dict[str, str | None]) -> dict[str, str]:
    """Leave out the rules that hold, and those that only met a fault again."""
    return {rule: why for rule, why in results.items() if why and not why.startswith(REPEATED)}


def check_head(head: str | type[Head], **options: Any) -> None:
    """Raise an AssertionError that names each rule that the head breaks. Call it from pytest."""
    if broken := broken_rules(run_rules(head, **options)):
        lines = (f"{rule}: {problem}" for rule, problem in broken.items())
        raise AssertionError("\n".join(["The head breaks the contract.", *lines]))


def _describe(error: Exception) -> str:
    if isinstance(error, WrongReturnError):  # The fault is in the method that it names.
        return str(error)
    foreign = f"{type(error).__name__}: {first_line(error)}"
    return fault_in_head(error) or (str(error) if isinstance(error, FewvitError) else foreign)


def _without_details(fault: str) -> str:
    """One fault reads differently for supports of different sizes, but only after its place."""
    return re.split(r"(?<=\d): |(?<= must return) ", fault)[0]


@contextmanager
def _quiet() -> Iterator[None]:
    """Of the warnings about the bench's tiny indexes, only a failed export concerns the author."""

    def concerns_author(record: logging.LogRecord) -> bool:
        return "ONNX" in record.getMessage()

    log.addFilter(concerns_author)
    try:
        yield
    finally:
        log.removeFilter(concerns_author)
