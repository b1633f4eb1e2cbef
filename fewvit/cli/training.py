"""Commands about episodes and data."""

from typing import Any

import click

import fewvit
from fewvit.cli import flags
from fewvit.cli.output import report, say, say_json, table
from fewvit.errors import FewvitError, listing, plural
from fewvit.recipes import read_recipe, recipe_files


@click.command(cls=flags.Command)
@click.option("--out", default="demo", metavar="DIR", show_default=True, help="Where to write.")
@flags.force
@flags.device
@flags.as_json
def demo(out: str, force: bool, device: str, as_json: bool) -> None:
    """Train, index and predict on handwritten digits. It needs no download."""
    from fewvit.demo import run_demo

    result = run_demo(out, force, device)
    if as_json:
        return say_json(result)
    say(result["verdict"])
    say(f"{result['example']['path']}: {result['example']['label']}")
    say(
        f"Accuracy on {result['images']} images of digits that it never trained on: "
        f"{result['accuracy']:.1%}"
    )
    say(f"Next: fewvit predict {result['index']} {result['example']['path']}")


@click.command("episode-train", cls=flags.Command)
@flags.data
@flags.out("MODEL")
@flags.head
@flags.backbone
@click.option("--model", metavar="MODEL", help="Start from this trained model.")
@flags.recipe
@click.option(
    "--val", metavar="DATA", help="Validate on these photos, instead of holding out part of DATA."
)
@flags.ways
@flags.shots
@flags.queries
@click.option("--episodes", type=int, metavar="N", help="How many episodes to train for.")
@click.option(
    "--minutes", type=float, metavar="M", help="How long to train instead, including preparation."
)
@flags.seed
@click.option("--resume", is_flag=True, help="Continue the interrupted run in --out.")
@flags.options
@flags.force
@flags.strict
@flags.device
@flags.as_json
def episode_train(data: str, as_json: bool, **chosen: Any) -> None:
    """Train a model on many classes, so that it tells new ones apart better.

    It trains a head (protonet by default) and the last blocks of the backbone.
    """
    from fewvit.training.budget import counting_from_launch

    with counting_from_launch():
        summary = flags.call(fewvit.train, data, **chosen).summary
    saved = f"Saved {chosen['out']} after {plural(summary['episodes'], 'episode')}."
    report(as_json, {"model": chosen["out"], **summary}, f"{saved} {summary['verdict']}")


@click.command(cls=flags.Command)
@flags.as_json
def recipes(as_json: bool) -> None:
    """List the built-in recipes."""
    found = {name: read_recipe(name) for name in recipe_files()}
    if not as_json:
        return table(
            (name, recipe.get("head", ""), recipe["description"]) for name, recipe in found.items()
        )
    for name, recipe in found.items():
        say_json({"name": name, "head": None, **recipe})


FINDINGS = {
    "unreadable": ("Unreadable files", "{path}: {error}".format_map),
    "empty_classes": ("Empty classes", str),
    "small_classes": (
        "Small classes, which can be enrolled but are too small to train on",
        "{0[0]}: {0[1]}".format,
    ),
    "imbalance": ("Imbalance", "{0[0]}: {0[1]}".format),
    "duplicates_within": ("Exact duplicates within a class", listing),
    "duplicates_across": ("Exact duplicates across classes", listing),
    "similar_names": ("Class names that differ only by case or spacing", listing),
    "near_duplicates": ("Near-duplicates", listing),
    "suspect_labels": (
        "Likely wrong labels",
        "{path}: labelled {label}, looks like {likely}".format_map,
    ),
}


@click.command(cls=flags.Command)
@flags.data
@click.option("--embed", is_flag=True, help="Also find near-duplicates and likely wrong labels.")
@flags.model
@flags.backbone
@flags.head
@flags.options
@click.option("--strict", is_flag=True, help="Exit with an error if anything is found.")
@flags.device
@flags.as_json
def check(data: str, strict: bool, as_json: bool, **chosen: Any) -> None:
    """Show how DATA is read, and list its problems. It changes nothing."""
    result = flags.call(fewvit.check, data, **chosen)
    count = f"{plural(result['images'], 'readable image')} in {plural(result['classes'], 'class')}."
    report(as_json, result, f"{count} No problems found." if result["ok"] else count)
    for key, (title, describe) in FINDINGS.items():
        if not as_json and (found := result.get(key)):
            say(f"{title}:")
            for item in found.items() if isinstance(found, dict) else found:
                say(f"  {describe(item)}")  # type: ignore[operator]
    if strict and not result["ok"]:
        raise FewvitError(f"{data} has problems (fatal under --strict).")


COMMANDS = (demo, episode_train, recipes, check)
