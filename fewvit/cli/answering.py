"""Commands that take an index or a model."""

import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import click

import fewvit
from fewvit.cli import flags
from fewvit.cli.output import pairs, report, say, say_json, table
from fewvit.errors import FewvitError, log, plural

source = click.argument("source", metavar="INDEX_OR_MODEL")
LISTED = 5
MOST_PIPED = 256 * 2**20  # Bytes.


@click.command(cls=flags.Command)
@source
@click.argument("images", nargs=-1, required=True, metavar="IMAGE_OR_FOLDER...")
@click.option(
    "--top", type=click.IntRange(min=1), metavar="K", help="Show the K most likely labels."
)
@click.option("--csv", "sheet", metavar="FILE", help="Also write the answers as a spreadsheet.")
@click.option("--sort-into", metavar="DIR", help="Also copy the photos into one folder per label.")
@click.option(
    "--together", is_flag=True, help="Answer for all photos together. It needs a head such as tim."
)
@flags.supply_head
@flags.force
@flags.strict
@flags.device
@flags.as_json
def predict(
    source: str,
    images: tuple[str, ...],
    top: int | None,
    sheet: str | None,
    sort_into: str | None,
    together: bool,
    head: str | None,
    force: bool,
    strict: bool,
    device: str,
    as_json: bool,
) -> None:
    """Say which class each image shows.

    Give - as the IMAGE to read standard input. If an image is unreadable, the command answers for
    the others and then exits with an error.
    """
    from fewvit.datasets.inputs import gather
    from fewvit.evaluation.piles import Sorter, sheet_at
    from fewvit.evaluation.subject import open_either

    opened, piped = open_either(source, head, device), _piped(images)
    pile = gather([piped if image == "-" else image for image in images], strict)
    answers: Callable[..., Iterator[fewvit.Prediction]] = opened.predict_many
    if together and not isinstance(opened, fewvit.Index):
        raise FewvitError(
            f"--together needs an index, and {source} is a model. Leave out --together."
        )
    if together:
        answers = partial(answers, together=True)
    unreadable, uncalibrated = 0, False
    with sheet_at(sheet, force) if sheet else nullcontext() as rows:
        sorter = Sorter(sort_into) if sort_into else None
        for answer in answers(pile, top=top or 5):
            is_piped = answer.path is None
            answer = replace(answer, path="-") if is_piped else answer
            if as_json:
                say_json(answer.to_json())
            elif not answer.error:
                _print_answer(answer, top or 1)
            if answer.error and strict:
                raise FewvitError(f"Cannot read {answer.path}: {answer.error}")
            if answer.error:
                log.warning(f"Cannot read {answer.path}: {answer.error}")
                unreadable += 1
            if rows is not None:
                rows.append(answer)
            if sorter:
                sorter.put(answer, piped if is_piped else None)
            uncalibrated |= answer.nearest is not None and answer.unknown is None
    if uncalibrated:
        log.warning(
            'This index is uncalibrated: confidence is a guess, and it never says "unknown".'
        )
    if unreadable:
        raise FewvitError(f"Skipped {plural(unreadable, 'unreadable image')}.")


def _piped(images: tuple[str, ...]) -> bytes | None:
    if "-" not in images:
        return None
    stream = sys.stdin.buffer
    if stream.isatty() or not (image := stream.read(MOST_PIPED + 1)):
        raise FewvitError("An IMAGE of - is standard input, which is empty. Pipe one image in.")
    if len(image) > MOST_PIPED:
        raise FewvitError(
            f"Standard input is over the limit of {MOST_PIPED >> 20} MB for an image."
        )
    return image


def _print_answer(answer: "fewvit.Prediction", top: int) -> None:
    line = f"{answer.path}  {answer.words()}  {answer.confidence:.1%}"
    if answer.characters:
        line += "  (" + ", ".join(f"{c.label} {c.probability:.0%}" for c in answer.characters) + ")"
    if answer.shortlist and len(answer.shortlist) > 1:
        line += f"  (shortlist: {', '.join(answer.shortlist)})"
    if answer.data and not answer.unknown:
        line += f"  {pairs(answer.data)}"
    say(line)
    if top > 1:
        table(("", f"{probability:6.1%}", label) for label, probability in answer.top)


@click.command(cls=flags.Command)
@flags.index
@click.argument("images", nargs=-1, required=True, metavar="IMAGE_OR_FOLDER...")
@flags.supply_head
@flags.strict
@flags.device
@flags.as_json
def review(path: str, images: tuple[str, ...], strict: bool, as_json: bool, **opening: Any) -> None:
    """Group unlabelled photos by likeness, with the most useful to label first."""
    for number, group in enumerate(fewvit.Index(path, **opening).review(images, strict=strict), 1):
        if as_json:
            say_json(group)
            continue
        verdict = "likely a new class"
        if group["suggestion"] is not None:
            verdict = f"probably {group['suggestion']} ({group['confidence']:.0%})"
        say(f"{number}. {plural(len(group['paths']), 'photo')}, {verdict}")
        for photo in group["paths"]:
            say(f"   {photo}")


@click.command(cls=flags.Command)
@source
@flags.data
@flags.unknown
@click.option(
    "--report", metavar="FILE.html", help="Also write a report with charts, as one HTML file."
)
@flags.supply_head
@flags.force
@flags.strict
@flags.device
@flags.as_json
def evaluate(source: str, data: str, as_json: bool, **chosen: Any) -> None:
    """Measure accuracy, calibration and "unknown" on labelled images."""
    from fewvit.evaluation.report import headline

    figures = flags.call(fewvit.evaluate, source, data, **chosen)
    if as_json:
        return say_json(figures)
    table(
        (name if not number else "", line)
        for name, text in headline(figures)
        for number, line in enumerate(text.split("\n"))
    )
    if figures["confused"]:
        say()
        say("Lowest recall (--json has every class):")
        worst = sorted(figures["recall"].items(), key=lambda item: item[1])[:LISTED]
        table(("", f"{rate:4.0%}", label) for label, rate in worst)
        say("Most confused:")
        table(
            ("", p["images"], f"{p['actual']} taken for {p['predicted']}")
            for p in figures["confused"][:LISTED]
        )


@click.command(cls=flags.Command)
@source
@click.argument("image")
@flags.out("FILE.png")
@flags.supply_head
@flags.force
@flags.device
@flags.as_json
def explain(source: str, image: str, as_json: bool, **chosen: Any) -> None:
    """Draw where the model looked in an image, and the most similar enrolled photos."""
    answer = flags.call(fewvit.explain, source, image, **chosen)
    record = (answer.to_json() if answer else {"path": image}) | {"picture": chosen["out"]}
    report(
        as_json,
        record,
        f"Wrote {chosen['out']}." + (f" The answer is {answer.words()}." if answer else ""),
    )


@click.command(cls=flags.Command)
@source
@flags.out("DIR")
@flags.supply_head
@flags.force
@flags.device
@flags.as_json
def export(source: str, device: str, as_json: bool, **chosen: Any) -> None:
    """Export to ONNX, with the labels and preprocessing, and check the result."""
    from fewvit.networks.devices import choose_device

    choose_device(device)
    config = flags.call(fewvit.export, source, **chosen)
    report(
        as_json,
        config,
        f"Wrote {chosen['out']}. Its results differ from fewvit's by at most "
        f"{config['largest_difference']:.1g}.",
    )


COMMANDS = (predict, review, evaluate, explain, export)
