"""Commands that answer with an index or a model."""

import os
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

import fewvit
from fewvit.cli import flags
from fewvit.cli.app import main
from fewvit.cli.flags import option
from fewvit.cli.index import OnIndex
from fewvit.cli.output import pairs, say, say_json, table
from fewvit.errors import FewvitError, log, plural
from fewvit.threads import cores

source = click.argument("source", metavar="INDEX_OR_MODEL")
LISTED = 5
PORT = click.IntRange(0, 65535)
MOST_PIPED = 256 * 2**20  # Bytes.


@main.command()
@source
@flags.images
@option("--top K", "Show the K most likely labels.", type=flags.COUNT)
@option("--csv FILE", "Also write the answers as a spreadsheet.")
@option("--sort-into DIR", "Also copy the photos into one folder per label.")
@option("--together", "Answer for all photos together. It needs a head such as tim.")
@flags.supply_head
@flags.force
@flags.strict
@flags.device
def predict(
    source: str, images: tuple[str, ...], top: int | None, strict: bool, **chosen: Any
) -> None:
    """Say which class each image shows.

    Give - as the IMAGE to read standard input. If an image is unreadable, the command answers for
    the others and then exits with an error, unless you give --skip-bad.
    """
    from fewvit.datasets.inputs import gather
    from fewvit.datasets.problems import UNREADABLE, Problem, judge
    from fewvit.evaluation.piles import Sorter, sheet_at
    from fewvit.evaluation.subject import open_either

    opened, piped = open_either(source, chosen["head"], chosen["device"]), _piped(images)
    problems: list[Problem] = []
    pile = gather([piped if image == "-" else image for image in images], problems.extend)
    together = {"together": True} if chosen["together"] else {}
    if together and not isinstance(opened, fewvit.Index):
        raise FewvitError(f"--together needs an index, and {source} is a model. Leave it out.")
    uncalibrated = False
    with sheet_at(chosen["csv"], chosen["force"]) if chosen["csv"] else nullcontext() as rows:
        sorter = Sorter(chosen["sort_into"]) if chosen["sort_into"] else None
        for found in opened.predict_many(pile, top=top or 5, **together):
            answer = replace(found, path=found.path or "-")
            say_json(answer.to_json())
            if answer.error:
                problems.append(Problem(UNREADABLE, answer.path or "-", answer.error))
            else:
                _print_answer(answer, top or 1)
            if rows is not None:
                rows.append(answer)
            if sorter:
                sorter.put(answer, None if found.path else piped)
            uncalibrated |= answer.nearest is not None and answer.unknown is None
    if uncalibrated:
        log.warning(
            'This index is uncalibrated: confidence is a guess, and it never says "unknown".'
        )
    judge(problems, strict=False)
    if strict and problems:
        raise FewvitError(f"Skipped {plural(len(problems), 'bad file')}.")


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
    if answer.data:
        line += f"  {pairs(answer.data)}"
    say(line)
    if top > 1:
        table(("", f"{probability:6.1%}", label) for label, probability in answer.top)


@main.command(cls=OnIndex)
@flags.images
@flags.strict
@flags.device
def review(index: "fewvit.Index", images: tuple[str, ...], strict: bool) -> None:
    """Group unlabelled photos by likeness, with the most useful to label first."""
    for number, group in enumerate(index.review(images, strict=strict), 1):
        say_json(group)
        verdict = "likely a new class"
        if group["suggestion"] is not None:
            verdict = f"probably {group['suggestion']} ({group['confidence']:.0%})"
        say(f"{number}. {plural(len(group['paths']), 'photo')}, {verdict}")
        for photo in group["paths"]:
            say(f"   {photo}")


@main.command()
@source
@flags.data
@flags.unknown
@option("--report FILE.html", "Also write a report with charts, as one HTML file.")
@flags.supply_head
@flags.force
@flags.strict
@flags.device
def evaluate(source: str, data: str, **chosen: Any) -> None:
    """Measure accuracy, calibration and "unknown" on labelled images."""
    from fewvit.evaluation.report import headline

    say_json(figures := flags.call(fewvit.evaluate, source, data, **chosen))
    table(
        (name if not number else "", line)
        for name, text in headline(figures)
        for number, line in enumerate(text.split("\n"))
    )
    if confused := figures["confused"][:LISTED]:
        say()
        say("Lowest recall (--json has every class):")
        worst = sorted(figures["recall"].items(), key=lambda item: item[1])[:LISTED]
        table(("", f"{rate:4.0%}", label) for label, rate in worst)
        say("Most confused:")
        table(("", p["images"], f"{p['actual']} taken for {p['predicted']}") for p in confused)


@main.command()
@source
@click.argument("image")
@flags.out("FILE.png")
@flags.supply_head
@flags.force
@flags.device
def explain(source: str, image: str, out: str, **chosen: Any) -> None:
    """Draw where the model looked in an image, and the most similar enrolled photos."""
    answer = fewvit.explain(source, image, out, **chosen)
    say_json((answer.to_json() if answer else {"path": image}) | {"picture": out})
    say(f"Wrote {out}." + (f" The answer is {answer.words()}." if answer else ""))


@main.command()
@source
@flags.out("DIR")
@flags.supply_head
@flags.force
@flags.device
def export(source: str, out: str, device: str, **chosen: Any) -> None:
    """Export to ONNX, with the labels and preprocessing, and check the result."""
    from fewvit.networks.devices import choose_device

    choose_device(device)
    say_json(config := fewvit.export(source, out, **chosen))
    difference = config["largest_difference"]
    say(f"Wrote {out}. Its results differ from fewvit's by at most {difference:.1g}.")


@main.command(json=False)
@flags.index
@option("--host TEXT", "The address to listen on.", default="127.0.0.1")
@option("--port", "The port to listen on. 0 picks a free one.", type=PORT, default=8000)
@option("--read-only", "Refuse every edit.")
@option("--collect", "Keep unknown and doubtful photos in the inbox.")
@flags.supply_head
@flags.device
def serve(path: str, host: str, port: int, **chosen: Any) -> None:
    """Serve an HTTP API and a page. If INDEX does not exist, start an empty one.

    If FEWVIT_TOKEN is set, clients must send it. It is required if --host is an address that
    other machines can reach. FEWVIT_PREDICT_TOKEN is a second token, which only gets answers.
    """
    from fewvit.server import app
    from fewvit.server.settings import Settings

    for name in ("token", "predict_token"):
        chosen[name] = os.environ.get(f"FEWVIT_{name.upper()}", "").strip() or None
    app.serve(Settings(Path(path), cores=cores(), **chosen), host, port)
