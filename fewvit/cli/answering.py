"""Commands that answer with an index or a model."""

import os
from collections import deque
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import click

import fewvit
from fewvit.cli import flags
from fewvit.cli.app import main
from fewvit.cli.flags import option
from fewvit.cli.index import OnIndex
from fewvit.cli.output import pairs, say, say_json, table
from fewvit.cli.pile import Pile, place_of
from fewvit.errors import FewvitError, log, plural
from fewvit.threads import cores

source = click.argument("source", metavar="INDEX_OR_MODEL")
LISTED = 5
PORT = click.IntRange(0, 65535)
ALWAYS_LISTED = 1000  # Classes that `detect` writes out even if it finds none of them.


@main.command()
@source
@flags.images_or_videos
@option("--top K", "Show the K most likely labels.", type=flags.COUNT)
@option("--boxes LABEL_FILE", "Name the boxes that this file, or folder of files, has in them.")
@flags.every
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
    """Say which class each image, or each frame of a video, shows.

    Give - as the IMAGE to read standard input. If an image is unreadable, the command answers for
    the others and then exits with an error, unless you give --skip-bad.
    """
    from fewvit.evaluation.piles import ANSWER_COLUMNS, Sorter, answer_row, sheet_at
    from fewvit.evaluation.subject import open_either

    opened, pile = (
        open_either(source, chosen["head"], chosen["device"]),
        Pile(images, chosen["every"]),
    )
    together = {"together": True} if chosen["together"] else {}
    if together and not isinstance(opened, fewvit.Index):
        raise FewvitError(f"--together needs an index, and {source} is a model. Leave it out.")
    if chosen["sort_into"] and (chosen["boxes"] or pile.has_video):
        raise FewvitError("--sort-into copies whole photos, and so takes no video or --boxes.")
    parts = pile.cut_by(chosen["boxes"]) if chosen["boxes"] else pile.images
    sheet = chosen["csv"] and sheet_at(chosen["csv"], chosen["force"], ANSWER_COLUMNS)
    uncalibrated = False
    with sheet or nullcontext() as add_row:
        sorter = Sorter(chosen["sort_into"]) if chosen["sort_into"] else None
        for found in opened.predict_many(parts, top=top or 5, every=chosen["every"], **together):
            if not (answer := pile.reported(found)).error:
                _print_answer(answer, top or 1)
            if add_row:
                add_row(answer_row(answer))
            if sorter:
                sorter.put(answer, None if found.path else pile.piped)
            uncalibrated |= answer.familiarity is not None and answer.unknown is None
    if uncalibrated:
        log.warning(
            "This index is uncalibrated for some answers: their confidence is a guess, and they "
            'are never "unknown". See `fewvit index info`.'
        )
    pile.finish(strict)


@main.command(cls=OnIndex)
@flags.images_or_videos
@option(
    "--min-score S",
    "Keep objects with this score or more.  [default: as chosen by the build]",
    type=click.FloatRange(0, 1),
)
@flags.every
@option("--draw DIR", "Also write each image with its boxes drawn.")
@option("--csv FILE", "Also write the counts as a spreadsheet.")
@option("--labels DIR", "Also write the images and their boxes, for a labelling tool.")
@option("--format", "The format of --labels.  [default: coco]", type=click.Choice(["coco", "yolo"]))
@flags.force
@flags.strict
@flags.device
def detect(
    index: "fewvit.Index", images: tuple[str, ...], force: bool, strict: bool, **chosen: Any
) -> None:
    """Find, name and count the objects in each image, or each frame of a video.

    The index must be built from data with boxes. Bad files and - are treated as by `predict`.
    """
    from fewvit.answering.detecting import detections
    from fewvit.evaluation.labelling import drawing_into, labelling_into
    from fewvit.evaluation.piles import COUNT_COLUMNS, count_row, sheet_at
    from fewvit.results import of_each_frame

    if chosen["format"] and not chosen["labels"]:
        raise FewvitError("--format applies to --labels. Add --labels DIR, or leave it out.")
    live, pile, last = index._live, Pile(images, chosen["every"]), deque[Any](maxlen=1)
    if live.finder()[0].has_learned_nothing:
        log.warning(index.status()["finder"]["advice"])
    labels = [each["label"] for each in index.classes(limit=ALWAYS_LISTED)["classes"]]
    answer = partial(detections, live, top=5, min_score=chosen["min_score"], watch=last.append)
    with ExitStack() as stack:
        add_row, writers = None, []
        if out := chosen["draw"]:
            writers.append(
                stack.enter_context(drawing_into(out, force, live.manifest().build.levels))
            )
        if out := chosen["labels"]:
            writers.append(
                stack.enter_context(labelling_into(out, chosen["format"] or "coco", labels))
            )
        if out := chosen["csv"]:
            add_row = stack.enter_context(sheet_at(out, force, COUNT_COLUMNS, blank=0))
        for found in of_each_frame(answer, pile.images, chosen["every"], fewvit.Detection):
            if not (shown := pile.reported(found)).error:
                say(f"{place_of(shown)}  {shown.words()}")
                for write in writers:
                    write(found, last[0])
            if add_row:
                add_row(count_row(shown, labels))
    pile.finish(strict)


def _print_answer(answer: "fewvit.Prediction", top: int) -> None:
    line = f"{place_of(answer)}  {answer.words()}  {answer.figure()}"
    if answer.unknown and answer.worst_box:
        line += f"  (worst at {answer.worst_box})"
    if answer.characters:
        line += "  (" + ", ".join(f"{c.label} {c.probability:.0%}" for c in answer.characters) + ")"
    if answer.shortlist and len(answer.shortlist) > 1:
        line += f"  (shortlist: {', '.join(answer.shortlist)})"
    if answer.data:
        line += f"  {pairs(answer.data)}"
    say(line)
    if top > 1 and not answer.only_class:
        table(("", f"{probability:6.1%}", label) for label, probability in answer.top)


@main.command(cls=OnIndex)
@flags.images
@flags.strict
@flags.device
def review(index: "fewvit.Index", images: tuple[str, ...], strict: bool) -> None:
    """Group unlabelled photos by likeness, with the most useful to label first."""
    status = index.status()
    for number, group in enumerate(index.review(images, strict=strict), 1):
        say_json(group)
        verdict = "unlike the good parts" if status["inspects"] else "likely a new class"
        if group["suggestion"] is not None:
            verdict = f"probably {group['suggestion']}"
            verdict += f" ({group['confidence']:.0%})" * (status["classes"] > 1)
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
    """Measure accuracy, calibration and "unknown" on labelled images, and finding on scenes.

    For an index that inspects, give the good parts as DATA and the faulty ones as --unknown, or
    give folders like MVTec AD's as DATA.
    """
    from fewvit.evaluation.report import by_class, headline

    say_json(figures := flags.call(fewvit.evaluate, source, data, **chosen))
    table(
        (name if not number else "", line)
        for name, text in headline(figures)
        for number, line in enumerate(text.split("\n"))
    )
    if "detection" in figures:
        say()
        table(by_class(figures["detection"]))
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
    """Draw where the model looked in an image, and the most similar enrolled photos.

    For an index that inspects, it draws where the part is unlike the good ones.
    """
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
