"""The conformance suite: every rule that a head must keep, and how a broken one is reported."""

import copy
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fewvit.authoring import answering_rules, learning_rules
from fewvit.authoring.bench import Bench, BrokenRuleError
from fewvit.errors import FewvitError, first_line, log
from fewvit.heads.calls import WrongReturnError, seeded
from fewvit.heads.contract import Head
from fewvit.heads.faults import fault_in_head

RULES: dict[str, Callable[[Bench], None]] = {
    "declarations": answering_rules.declarations,
    "return types": answering_rules.return_types,
    "right before training": learning_rules.right_before_training,
    "finite loss": learning_rules.finite_loss,
    "gradients reach the backbone": learning_rules.gradients_reach_backbone,
    "loss falls": learning_rules.loss_falls,
    "right after training": learning_rules.right_after_training,
    "independent of batch neighbours": answering_rules.batch_neighbours,
    "independent of support order": answering_rules.support_order,
    "independent of query order": answering_rules.query_order,
    "no state between fits": answering_rules.no_state,
    "inputs unchanged": answering_rules.inputs_unchanged,
    "uneven shots": answering_rules.uneven_shots,
    "one shot": answering_rules.one_shot,
    "one class": answering_rules.one_class,
    "many classes": answering_rules.many_classes,
    "cached = live": answering_rules.cached_equals_live,
    "index = evaluator": answering_rules.index_equals_evaluator,
    "save and load": answering_rules.save_and_load,
}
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
    plain = (
        str(error)
        if isinstance(error, FewvitError)
        else f"{type(error).__name__}: {first_line(error)}"
    )
    return fault_in_head(error) or plain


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
