"""`fewvit index ...`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import click

import fewvit
from fewvit.cli import facts, flags
from fewvit.cli.app import main
from fewvit.cli.flags import option
from fewvit.cli.output import say, say_json, table
from fewvit.errors import FewvitError, plural

STEPS_SHOWN = 20


class OnIndex(flags.Command):
    """Its first argument is INDEX, which it gets opened. An edit returns what it did, in words."""

    def __init__(self, *, params: list[click.Parameter], **rest: Any) -> None:
        head = click.Option(["--head"], metavar="FILE.py:Class", help=flags.OWN_HEAD)
        super().__init__(params=[click.Argument(["index"]), *params, head], **rest)

    def invoke(self, ctx: click.Context) -> None:
        opening = {name: ctx.params.pop(name) for name in ctx.params.keys() & {"head", "device"}}
        index = ctx.params["index"] = fewvit.Index(ctx.params["index"], **opening)
        if news := super().invoke(ctx):
            facts.give(index)
            say(f"{news} {facts.size_of(index)}")


@main.group("index")
def group() -> None:
    """Build and edit an index, the file that holds a recogniser."""


group.command_class = OnIndex


@group.command(cls=flags.Command)
@flags.data
@flags.out("INDEX")
@flags.recipe
@option("--names", "Use what the class names mean, even with no photos. It needs SigLIP.")
@flags.unlabelled
@option("--any-angle", "Recognise things that lie turned any way, as when seen from above.")
@flags.tune
@flags.minutes
@flags.model
@flags.backbone
@flags.head
@option("--shots K", "Use only the first K images of each class, in order of file name.", type=int)
@option("--detect/--no-detect", "If DATA has boxes, learn to find such objects.", default=True)
@flags.precision
@flags.keep_photos
@option(
    "--thumbnails/--no-thumbnails",
    "Store thumbnails, for `explain`, reports and the page.",
    default=True,
)
@flags.options
@flags.force
@flags.strict
@flags.device
def build(data: str, **chosen: Any) -> None:
    """Make a recogniser from labelled photos. Only a finder, for boxes, needs training.

    For the best answers, add --tune. For the quickest, give --recipe fast. With --names, DATA may
    be a text file with one name on each line. If DATA has one class, the index inspects: it takes
    the photos for good parts, and calls a faulty one unknown.
    """
    _built(flags.call(fewvit.Index.build, data, **chosen), "Built the index.")


@group.command(cls=flags.Command)
@flags.index
@flags.recipe
@option("--names/--no-names", "Whether to use the meaning of the class names too.", default=None)
@flags.unlabelled
@option("--any-angle/--no-any-angle", "Whether things may lie turned any way.", default=None)
@flags.tune
@flags.minutes
@flags.model
@flags.backbone
@flags.head
@option("--detect/--no-detect", "Whether to learn a finder from its scenes.", default=None)
@flags.precision
@flags.keep_photos
@flags.options
@flags.strict
@flags.device
def rebuild(path: str, device: str, **chosen: Any) -> None:
    """Process all photos and scenes again, perhaps with another recipe, model or tuning.

    Without --recipe, --model or --backbone, it keeps the index's own model.
    """
    index = fewvit.Index(path, device=device)
    flags.call(index.rebuild, **chosen)
    _built(index, "Rebuilt the index.")


def _built(index: fewvit.Index, news: str) -> None:
    say_json(found := index.info())
    say(f"{news} {facts.size_of(index)}")
    table(facts.outlook(found))


@group.command()
def info(index: fewvit.Index) -> None:
    """Show the classes, the model, the calibration and the accuracy to expect."""
    say_json(found := index.info())
    facts.show(found)


@group.command("list")
@click.argument("label", required=False)
def list_photos(index: fewvit.Index, label: str | None) -> None:
    """List the photos, or one class's: id, label, path and group."""
    say_json(*(records := index.list(label)))
    table(map(_photo, records))


def _photo(record: dict[str, Any]) -> tuple[object, ...]:
    box = f" (box {','.join(map(str, record['box']))})" if "box" in record else ""
    return record["id"], record["label"], record["path"] + box, record["group"] or ""


@group.command()
@click.argument("label")
@click.argument("images", nargs=-1, metavar="IMAGE_OR_FOLDER...")
@flags.strict
@flags.device
def add(index: fewvit.Index, label: str, images: tuple[str, ...], strict: bool) -> str:
    """Add images to a new or an existing class. One that is in another class is moved.

    Under --names, a class that is given no images is recognised by its name.
    """
    if not images and index._live.manifest().build.text_tower and not os.path.exists(label):  # noqa: PTH110
        index.add(label)
        return f"{label} is recognised by its name, even with no photos."
    _require_label(index, label, images)
    if added := index.add(label, images, strict=strict):
        return f"Added {plural(added, 'image')} to {label}."
    return f"{label} already has those images."


@group.command()
@click.argument("label")
@click.argument("photos", nargs=-1, metavar="PHOTO...")
def move(index: fewvit.Index, label: str, photos: tuple[str, ...]) -> str:
    """Move photos to a new or an existing class. A PHOTO is an id, or the image file."""
    _require_label(index, label, photos)
    moved = index.move(label, photos)
    return f"Moved {plural(moved, 'photo')} to {label}." if moved else f"{label} has them already."


def _require_label(index: fewvit.Index, label: str, photos: tuple[str, ...]) -> None:
    """Catch a forgotten LABEL, whose place the first photo or folder has taken."""
    from fewvit.images.decoding import SUFFIXES, is_image

    is_photo = os.path.isfile(label) and (Path(label).suffix.lower() in SUFFIXES or is_image(label))  # noqa: PTH113
    if not photos and not os.path.exists(label):  # noqa: PTH110
        raise click.UsageError(f"The photos are missing. Give them after the label {label!r}.")
    if not photos or (is_photo and not index.classes(label=label)["total"]):
        raise FewvitError(
            f"The label is missing: {label} is {'an image file' if is_photo else 'a path'}. Give "
            "the label first, and then the photos."
        )


@group.command()
@click.argument("photos", nargs=-1, required=True, metavar="PHOTO...")
def drop(index: fewvit.Index, photos: tuple[str, ...]) -> str:
    """Remove photos. A PHOTO is an id from `index list`, or the image file."""
    return f"Dropped {plural(index.drop(photos), 'photo')}."


@group.command()
def drop_unlabelled(index: fewvit.Index) -> str:
    """Remove the photos that came with --unlabelled."""
    return f"Dropped {plural(index.drop_unlabelled(), 'unlabelled photo')}."


@group.command()
@click.argument("label")
def remove(index: fewvit.Index, label: str) -> str:
    """Remove a class. `index undo` brings it back."""
    index.remove(label)
    return f"Removed {label}."


@group.command()
@click.argument("old")
@click.argument("new")
def rename(index: fewvit.Index, old: str, new: str) -> str:
    """Rename a class."""
    index.rename(old, new)
    return f"Renamed {old} to {new}."


@group.command()
@click.argument("source")
@click.argument("target")
def merge(index: fewvit.Index, source: str, target: str) -> str:
    """Move all of the class SOURCE into the class TARGET."""
    index.merge(source, target)
    return f"Merged {source} into {target}."


@group.command("set")
@click.argument("label")
@click.argument("pairs", nargs=-1, required=True, metavar="KEY=VALUE...")
def set_data(index: fewvit.Index, label: str, pairs: tuple[str, ...]) -> None:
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
    data = index.set(label, data)
    facts.give(index)
    say(f"{label} has this data:" if data else f"{label} has no data.")
    table(("", key, value) for key, value in data.items())


@group.command()
@flags.data
@option("--prune", "Also remove the photos that came from DATA and are no longer there.")
@option("--force", "Go on even if most of those photos are gone.")
@option("--dry-run", "Show the plan, and change nothing.")
@flags.strict
@flags.device
def sync(index: fewvit.Index, data: str, dry_run: bool, **chosen: Any) -> None:
    """Update the index from DATA: add new photos, and follow changes of class. Hand edits stay."""
    say_json(result := index.sync(data, dry_run=dry_run, **chosen))
    steps = result["plan"] if dry_run else result["plan"][:STEPS_SHOWN]
    table(map(_step, steps))
    if len(steps) < len(result["plan"]):
        say(f"And {len(result['plan']) - len(steps):,} more.")
    for old, new in result["renamed"].items():
        say(f"The class {old} becomes {new}, with its data and all its photos.")
    for old, new in result["merged"].items():
        say(f"The class {old} is merged into {new}, with its data.")
    if result["corrected"]:
        say(f"Your corrections overrule the data for {plural(result['corrected'], 'photo')}.")
    if result["stale"]:
        say(f"The data no longer has {plural(result['stale'], 'photo')}. --prune drops those.")
    news = "{added:,} added, {moved:,} moved, {removed:,} removed".format(**result)
    if result["updated"]:
        news += f", {result['updated']:,} with a new path or group"
    say(f"{'Not done' if dry_run else 'Synced'}: {news}. {facts.size_of(index)}")


def _step(step: dict[str, Any]) -> tuple[str, str, str]:
    before, after, path = step["from"], step["to"], step["path"]
    if before and after:
        return "move", path, f"from {before} to {after}"
    return ("add", path, f"to {after}") if after else ("remove", path, f"from {before}")


@group.command()
def undo(index: fewvit.Index) -> str:
    """Undo the last edit. Run it again to go further back."""
    return f"Took back: {index.undo()}."


@group.command()
def forget(index: fewvit.Index) -> str:
    """Permanently erase removed photos, the undo history and the cache of embeddings."""
    return f"Erased the history, and {plural(index.forget(), 'dropped photo')}."


@group.command()
def refit(index: fewvit.Index) -> str:
    """Recompute the search structure and calibration of a large index after many edits."""
    index.refit()
    return "Refitted."


@group.command()
@click.argument("data", required=False)
@flags.label_column
@flags.unknown
@option(
    "--keep FLOAT",
    "The share of photos of enrolled classes that must not be called unknown.",
    default=0.95,
)
@option(
    "--coverage FLOAT", "The share of shortlists that must contain the right label.", default=0.9
)
@option(
    "--max-error E", "Mark as sure only answers of which at most this share is wrong.", type=float
)
@flags.strict
@flags.device
def calibrate(index: fewvit.Index, data: str | None, **chosen: Any) -> None:
    """Set the confidence and "unknown" from labelled photos that are not enrolled.

    Afterwards, answers also have a shortlist of likely labels. For an index that inspects, give
    faulty parts as --unknown. It can do without DATA.
    """
    say_json(result := index.calibrate(data, **chosen))
    say(f"Calibrated {facts.calibration(result)}.")
    if result["sure_share"]:
        say(facts.promise(result))


@group.command()
@flags.out("DIR")
def extract(index: fewvit.Index, out: str) -> None:
    """Write the photos out, in one folder per class."""
    count = index.extract(out)
    say_json({"images": count, "out": out})
    say(f"Wrote {plural(count, 'photo')} to {out}.")
