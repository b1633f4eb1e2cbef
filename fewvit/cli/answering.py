"""Commands that take an index or a model."""

from typing import Any

import click

import fewvit
from fewvit.cli import flags
from fewvit.cli.output import report, say, say_json, table
from fewvit.errors import FewvitError, log, plural

source = click.argument("source", metavar="INDEX_OR_MODEL")
LISTED = 5


@click.command()
@source
@click.argument("images", nargs=-1, required=True, metavar="IMAGE_OR_FOLDER...")
@click.option("--top", type=click.IntRange(min=1), metavar="K", help="Show the K best labels.")
@flags.supply_head
@flags.strict
@flags.device
@flags.as_json
def predict(
    source: str,
    images: tuple[str, ...],
    top: int | None,
    head: str | None,
    strict: bool,
    device: str,
    as_json: bool,
) -> None:
    """Name images. It exits with an error, after the rest, if one is unreadable."""
    from fewvit.tools.subject import open_either

    unreadable, uncalibrated = 0, False
    for answer in open_either(source, head, device).predict_many(images, top=top or 5):
        if as_json:
            say_json(answer.to_json())
        elif not answer.error:
            _print_answer(answer, top or 1)
        if answer.error and strict:
            raise FewvitError(f"Cannot read {answer.path}: {answer.error}")
        if answer.error:
            log.warning(f"Cannot read {answer.path}: {answer.error}")
            unreadable += 1
        uncalibrated |= answer.nearest is not None and answer.unknown is None
    if uncalibrated:
        log.warning(
            'This index is uncalibrated: confidence is a guess, and it never says "unknown".'
        )
    if unreadable:
        raise FewvitError(f"Skipped {plural(unreadable, 'unreadable image')}.")


def _print_answer(answer: "fewvit.Prediction", top: int) -> None:
    line = f"{answer.path}  {answer.words()}  {answer.confidence:.1%}"
    if answer.characters:
        line += "  (" + ", ".join(f"{c.label} {c.probability:.0%}" for c in answer.characters) + ")"
    if answer.shortlist and len(answer.shortlist) > 1:
        line += f"  (shortlist: {', '.join(answer.shortlist)})"
    say(line)
    if top > 1:
        table(("", f"{probability:6.1%}", label) for label, probability in answer.top)


@click.command()
@source
@click.argument("data")
@flags.unknown
@click.option("--report", metavar="FILE.html", help="Also write a self-contained page.")
@flags.supply_head
@flags.force
@flags.strict
@flags.device
@flags.as_json
def evaluate(source: str, data: str, as_json: bool, **chosen: Any) -> None:
    """Measure accuracy, calibration and "unknown" on labelled images."""
    from fewvit.tools.summary import headline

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


@click.command()
@source
@click.argument("image")
@flags.out("FILE.png")
@flags.supply_head
@flags.force
@flags.device
@flags.as_json
def explain(source: str, image: str, as_json: bool, **chosen: Any) -> None:
    """Draw where the model looked, and an index's nearest enrolled photos."""
    answer = flags.call(fewvit.explain, source, image, **chosen)
    record = (answer.to_json() if answer else {"path": image}) | {"picture": chosen["out"]}
    report(
        as_json,
        record,
        f"Wrote {chosen['out']}." + (f" The answer is {answer.words()}." if answer else ""),
    )


@click.command()
@source
@flags.out("DIR")
@flags.supply_head
@flags.force
@flags.device
@flags.as_json
def export(source: str, device: str, as_json: bool, **chosen: Any) -> None:
    """Write ONNX with its preprocessing, labels and memory, and verify it on the CPU."""
    from fewvit.system.devices import choose_device

    choose_device(device)
    config = flags.call(fewvit.export, source, **chosen)
    report(
        as_json,
        config,
        f"Wrote {chosen['out']}. It matches fewvit to {config['largest_difference']:.1g}.",
    )


COMMANDS = (predict, evaluate, explain, export)
