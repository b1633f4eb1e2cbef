"""`fewvit index ...`."""

from typing import Any

import click

import fewvit
from fewvit.cli import flags
from fewvit.cli.output import pairs, report, say, say_json, table
from fewvit.errors import plural

SCORING = {
    "memory": "",
    "graph": ", with its own score as a graph",
    "torch": ", whose score needs torch and the head to predict",
    "together": ", which is transductive under `predict --together`",
}
LISTED = 200
CONFUSED_SHOWN = 3


@click.group()
def index() -> None:
    """Build and edit an index, the file that holds a recogniser."""


@index.command(cls=flags.Command)
@flags.data
@flags.out("INDEX")
@flags.recipe
@click.option(
    "--names",
    is_flag=True,
    help="Use the meaning of the class names too. It needs SigLIP, as in the default recipe.",
)
@flags.tune
@flags.minutes
@flags.model
@flags.backbone
@flags.head
@click.option(
    "--shots",
    type=int,
    metavar="K",
    help="Use only the first K images of each class, in order of file name.",
)
@flags.precision
@flags.keep_photos
@click.option(
    "--thumbnails/--no-thumbnails",
    default=True,
    help="Store thumbnails, for `explain`, reports and the page.",
)
@flags.options
@flags.force
@flags.strict
@flags.device
@flags.as_json
def build(data: str, as_json: bool, **chosen: Any) -> None:
    """Make a recogniser from labelled photos. It needs no training.

    For the best answers, add --tune. For the quickest, give --recipe fast.
    """
    built = flags.call(fewvit.Index.build, data, **chosen)
    done(built, "Built the index.", as_json)
    if not as_json:
        table(outlook(built.info()))


@index.command(cls=flags.Command)
@flags.index
@click.argument("label")
@click.argument("images", nargs=-1, metavar="IMAGE_OR_FOLDER...")
@flags.supply_head
@flags.strict
@flags.device
@flags.as_json
def add(
    path: str, label: str, images: tuple[str, ...], strict: bool, as_json: bool, **opening: Any
) -> None:
    """Add images to a new or an existing class."""
    opened = fewvit.Index(path, **opening)
    flags.require_label(opened, label, images)
    added = opened.add(label, images, strict=strict)
    news = (
        f"Added {plural(added, 'image')} to {label}."
        if added
        else f"{label} already has those images."
    )
    done(opened, news, as_json)


@index.command(cls=flags.Command)
@flags.index
@click.argument("label")
@flags.supply_head
@flags.as_json
def remove(path: str, label: str, head: str | None, as_json: bool) -> None:
    """Remove a class. `index undo` brings it back."""
    opened = fewvit.Index(path, head=head)
    opened.remove(label)
    done(opened, f"Removed {label}.", as_json)


@index.command(cls=flags.Command)
@flags.index
@click.argument("old")
@click.argument("new")
@flags.supply_head
@flags.as_json
def rename(path: str, old: str, new: str, head: str | None, as_json: bool) -> None:
    """Rename a class."""
    opened = fewvit.Index(path, head=head)
    opened.rename(old, new)
    done(opened, f"Renamed {old} to {new}.", as_json)


@index.command(cls=flags.Command)
@flags.index
@flags.supply_head
@flags.as_json
def refit(path: str, head: str | None, as_json: bool) -> None:
    """Recompute the search structure and calibration of a large index after many edits."""
    opened = fewvit.Index(path, head=head)
    opened.refit()
    done(opened, "Refitted.", as_json)


@index.command(cls=flags.Command)
@flags.index
@flags.data
@flags.unknown
@click.option(
    "--keep",
    type=float,
    default=0.95,
    show_default=True,
    help="The share of photos of enrolled classes that must not be called unknown.",
)
@click.option(
    "--coverage",
    type=float,
    default=0.9,
    show_default=True,
    help="The share of shortlists that must contain the right label.",
)
@flags.supply_head
@flags.strict
@flags.device
@flags.as_json
def calibrate(
    path: str, data: str, head: str | None, device: str, as_json: bool, **chosen: Any
) -> None:
    """Set the confidence and "unknown" from labelled photos that are not enrolled.

    Afterwards, answers also have a shortlist of likely labels.
    """
    result = fewvit.Index(path, head=head, device=device).calibrate(data, **chosen)
    report(as_json, result, f"Calibrated {_calibration(result)}.")


@index.command(cls=flags.Command)
@flags.index
@flags.supply_head
@flags.as_json
def info(path: str, head: str | None, as_json: bool) -> None:
    """Show the classes, the model, the calibration and the accuracy to expect."""
    facts = fewvit.Index(path, head=head).info()
    if as_json:
        return say_json(facts)
    missing = facts["why_uncalibrated"]
    stale = f"approximate, with {plural(facts['edits_since_refit'], 'edit')} since `index refit`"
    table(
        [
            ("Holds", _holds(facts["images"], len(facts["classes"]))),
            ("Head", facts["head"] + SCORING[facts["scoring"]]),
            *map(_encoder, facts["encoders"]),
            ("Search", stale if facts["approximate"] else "exact"),
            ("Calibration", f"none. {missing}" if missing else _calibration(facts["calibration"])),
            ("Photos", "kept in the index" if facts["keep_photos"] else "not kept"),
            ("Format", facts["format"]),
            *outlook(facts),
        ]
    )
    say()
    table(
        (count, label, pairs(facts["data"].get(label, {})))
        for label, count in list(facts["classes"].items())[:LISTED]
    )
    if len(facts["classes"]) > LISTED:
        say("--json lists the rest.")


def done(opened: "fewvit.Index", news: str, as_json: bool) -> None:
    if as_json:
        return say_json(opened.info())
    manifest = opened._live.manifest()  # `info` would read a million labels.
    note = " Its answers are approximate at this size." if manifest.rule else ""
    images, classes = (manifest.ledger.rows.get(each, 0) for each in ("enrolled", "classes"))
    say(f"{news} {opened.path} holds {_holds(images, classes)}.{note}")


def outlook(facts: dict[str, Any]) -> list[tuple[str, str]]:
    rows, estimate, names_weight = [], facts["estimate"], facts["names_weight"]
    if facts["tuning"]:
        rows.append(("Tuning", _tuning(facts["tuning"])))
    if names_weight is not None and len(facts["classes"]) > 1:
        unused = "left out, since they do not describe the photos"
        rows.append(("Class names", f"weight {names_weight:.2g}" if names_weight else unused))
    if estimate is None:
        return [*rows, ("No estimate", facts["why_no_estimate"])]
    low, high = estimate["interval"]
    expected = f"about {estimate['accuracy']:.0%} right on later photos ({low:.0%} to {high:.0%})"
    rows.append(("Expect", expected))
    for number, pair in enumerate(estimate["confused"][:CONFUSED_SHOWN]):
        text = f"{' and '.join(pair['labels'])} ({plural(pair['images'], 'photo')})"
        rows.append(("" if number else "Most confused", text))
    return [*rows, ("Next step", estimate["next_step"])]


def _tuning(found: dict[str, Any]) -> str:
    if found["before"] is None:
        return "left out, since too few photos can be held out to show that it helps"
    if not found["photos"]:
        return f"left out, since it did not help on {plural(found['held_out'], 'held-out photo')}"
    return (
        f"{found['before']:.0%} expected before and {found['after']:.0%} after, from "
        f"{plural(found['photos'], 'photo')}; {found['added_since']:,} added since"
    )


def _encoder(encoder: dict[str, Any]) -> tuple[str, str]:
    title = f"{encoder['name'].capitalize()} encoder"
    return title, "{backbone} in {precision} ({reason})".format_map(encoder)


def _holds(images: int, classes: int) -> str:
    return f"{plural(images, 'image')} in {plural(classes, 'class')}"


def _calibration(state: dict[str, Any]) -> str:
    text = (
        f"on {plural(state['images'], state['kind'] + ' image')}, to keep {state['keep']:.0%} "
        "of known images"
    )
    if state["kind"] == "enrolled":
        return f"{text} (`index calibrate` on other photos is more exact)"
    text += f" and cover {state['coverage']:.0%}"
    if state["unknown_rejected"] is not None:
        text += f"; that rejects {state['unknown_rejected']:.0%} of the strangers"
    return text
