"""The `fewvit index ...` commands that keep a gallery up."""

from typing import Any

import click

import fewvit
from fewvit.cli import flags
from fewvit.cli.index import done, outlook
from fewvit.cli.output import report, say, say_json, table
from fewvit.errors import FewvitError, plural

STEPS_SHOWN = 20


@click.command("list", cls=flags.Command)
@flags.index
@click.argument("label", required=False)
@flags.supply_head
@flags.as_json
def list_photos(path: str, label: str | None, head: str | None, as_json: bool) -> None:
    """List the photos, or one class's: id, label, path and group."""
    records = fewvit.Index(path, head=head).list(label)
    if not as_json:
        return table(map(_photo, records))
    for record in records:
        say_json(record)


def _photo(record: dict[str, Any]) -> tuple[object, ...]:
    box = f" (box {','.join(map(str, record['box']))})" if "box" in record else ""
    return record["id"], record["label"], record["path"] + box, record["group"] or ""


@click.command(cls=flags.Command)
@flags.index
@click.argument("photos", nargs=-1, required=True, metavar="PHOTO...")
@flags.supply_head
@flags.as_json
def drop(path: str, photos: tuple[str, ...], head: str | None, as_json: bool) -> None:
    """Remove photos. A PHOTO is an id from `index list`, or the image file."""
    opened = fewvit.Index(path, head=head)
    done(opened, f"Dropped {plural(opened.drop(photos), 'photo')}.", as_json)


@click.command(cls=flags.Command)
@flags.index
@click.argument("label")
@click.argument("photos", nargs=-1, metavar="PHOTO...")
@flags.supply_head
@flags.as_json
def move(path: str, label: str, photos: tuple[str, ...], head: str | None, as_json: bool) -> None:
    """Move photos to a new or an existing class. A PHOTO is an id, or the image file."""
    opened = fewvit.Index(path, head=head)
    flags.require_label(opened, label, photos)
    moved = opened.move(label, photos)
    news = f"Moved {plural(moved, 'photo')} to {label}." if moved else f"{label} has them already."
    done(opened, news, as_json)


@click.command(cls=flags.Command)
@flags.index
@click.argument("source")
@click.argument("target")
@flags.supply_head
@flags.as_json
def merge(path: str, source: str, target: str, head: str | None, as_json: bool) -> None:
    """Move all of the class SOURCE into the class TARGET."""
    opened = fewvit.Index(path, head=head)
    opened.merge(source, target)
    done(opened, f"Merged {source} into {target}.", as_json)


@click.command("set", cls=flags.Command)
@flags.index
@click.argument("label")
@click.argument("pairs", nargs=-1, required=True, metavar="KEY=VALUE...")
@flags.supply_head
@flags.as_json
def set_data(
    path: str, label: str, pairs: tuple[str, ...], head: str | None, as_json: bool
) -> None:
    """Attach text to a class, for `predict` to return. KEY= removes a key.

    Under --names, the key `description` is read in place of the label.
    """
    data: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise FewvitError(f"Give KEY=VALUE, not {pair!r}. Quote a value that has spaces.")
        if data.setdefault(key, value) != value:
            raise FewvitError(f"{key} is given twice, as {data[key]!r} and {value!r}.")
    opened = fewvit.Index(path, head=head)
    data = opened.set(label, data)
    if as_json:
        return say_json(opened.info())
    say(f"{label} has this data:" if data else f"{label} has no data.")
    table(("", key, value) for key, value in data.items())


@click.command(cls=flags.Command)
@flags.index
@flags.data
@click.option(
    "--prune",
    is_flag=True,
    help="Also remove photos that DATA no longer has, except those from `index add`.",
)
@click.option("--dry-run", is_flag=True, help="Show the plan, and change nothing.")
@flags.supply_head
@flags.strict
@flags.device
@flags.as_json
def sync(path: str, data: str, head: str | None, device: str, as_json: bool, **chosen: Any) -> None:
    """Update the index from DATA: add new photos, and follow changes of class."""
    opened = fewvit.Index(path, head=head, device=device)
    result = opened.sync(data, **chosen)
    if as_json:
        return say_json(result)
    steps = result["plan"] if chosen["dry_run"] else result["plan"][:STEPS_SHOWN]
    table(map(_step, steps))
    if len(steps) < len(result["plan"]):
        say(f"And {len(result['plan']) - len(steps):,} more.")
    for old, new in result["renamed"].items():
        say(f"The class {old} becomes {new}, with its data and all its photos.")
    if result["stale"]:
        say(f"The data no longer has {plural(result['stale'], 'photo')}. --prune drops those.")
    news = "{added:,} added, {moved:,} moved, {removed:,} removed".format(**result)
    if result["updated"]:
        news += f", {result['updated']:,} with a new path or group"
    done(opened, f"Not done: {news}." if chosen["dry_run"] else f"Synced: {news}.", as_json)


def _step(step: dict[str, Any]) -> tuple[str, str, str]:
    before, after, path = step["from"], step["to"], step["path"]
    if before and after:
        return "move", path, f"from {before} to {after}"
    return ("add", path, f"to {after}") if after else ("remove", path, f"from {before}")


@click.command(cls=flags.Command)
@flags.index
@flags.supply_head
@flags.as_json
def undo(path: str, head: str | None, as_json: bool) -> None:
    """Undo the last edit. Run it again to go further back."""
    opened = fewvit.Index(path, head=head)
    done(opened, f"Took back: {opened.undo()}.", as_json)


@click.command(cls=flags.Command)
@flags.index
@flags.supply_head
@flags.as_json
def forget(path: str, head: str | None, as_json: bool) -> None:
    """Permanently erase removed photos. Earlier edits can then not be undone."""
    opened = fewvit.Index(path, head=head)
    done(opened, f"Erased the history, and {plural(opened.forget(), 'dropped photo')}.", as_json)


@click.command(cls=flags.Command)
@flags.index
@flags.recipe
@click.option(
    "--names/--no-names", default=None, help="Whether to use the meaning of the class names too."
)
@flags.tune
@flags.minutes
@flags.model
@flags.backbone
@flags.head
@flags.precision
@flags.keep_photos
@flags.options
@flags.strict
@flags.device
@flags.as_json
def rebuild(path: str, device: str, as_json: bool, **chosen: Any) -> None:
    """Process all photos again, with another recipe or model, or with new tuning.

    Without --recipe, --model or --backbone, it keeps the index's own model. It cannot be undone.
    """
    opened = fewvit.Index(path, device=device)
    flags.call(opened.rebuild, **chosen)
    done(opened, "Rebuilt the index.", as_json)
    if not as_json:
        table(outlook(opened.info()))


@click.command(cls=flags.Command)
@flags.index
@flags.out("DIR")
@flags.supply_head
@flags.as_json
def extract(path: str, out: str, head: str | None, as_json: bool) -> None:
    """Write the photos out, in one folder per class."""
    count = fewvit.Index(path, head=head).extract(out)
    report(as_json, {"images": count, "out": out}, f"Wrote {plural(count, 'photo')} to {out}.")


COMMANDS = (list_photos, drop, move, merge, set_data, sync, undo, forget, rebuild, extract)
