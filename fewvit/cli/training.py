"""Commands about episodes and data."""

import os
import shlex
from collections.abc import Callable
from typing import Any

import click

import fewvit
from fewvit.cli import flags
from fewvit.cli.app import main
from fewvit.cli.flags import option
from fewvit.cli.output import lines_of, say, say_json, table, wants_json
from fewvit.errors import FewvitError, listing, log, plural
from fewvit.settings import read_recipe, recipe_files

FORM = click.Choice(["md", "csv", "tex"])
COUNTED = "{0[0]}: {0[1]}".format
FINDINGS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "unreadable": ("Unreadable files", "{path}: {error}".format_map),
    "flat": ("Images of one flat colour", str),
    "empty_classes": ("Empty classes", str),
    "small_classes": (
        "Small classes, which can be enrolled but are too small to train on",
        COUNTED,
    ),
    "imbalance": ("Imbalance", COUNTED),
    "duplicates_within": ("Exact duplicates within a class", listing),
    "duplicates_across": ("Exact duplicates across classes", listing),
    "similar_names": ("Class names that differ only by case or spacing", listing),
    "near_duplicates": ("Near-duplicates", listing),
    "suspect_labels": (
        "Likely wrong labels",
        "{path}: labelled {label}, looks like {likely}".format_map,
    ),
}


@main.command()
@option("--out DIR", "Where to write.", default="demo")
@flags.force
@flags.device
def demo(out: str, force: bool, device: str) -> None:
    """Train, index, predict and detect on handwritten digits. It needs no download."""
    from fewvit.demo import run_demo

    say_json(result := run_demo(out, force, device))
    example, images = result["example"], result["images"]
    say(result["verdict"])
    say(f"{example['path']}: {example['label']}")
    say(f"Accuracy on {images} images of digits that it never trained on: {result['accuracy']:.1%}")
    scene = result["scene"]
    say(
        f"{scene['path']} has "
        + ", ".join(f"{n} x {label}" for label, n in scene["counts"].items())
    )
    say(f"Next: fewvit predict {result['index']} {example['path']}")
    say(f"      fewvit detect {result['scenes_index']} {scene['path']} --draw drawn")


@main.command()
@flags.data
@flags.out("MODEL")
@flags.head
@flags.backbone
@option("--model MODEL", "Start from this trained model.")
@flags.recipe
@option("--val DATA", "Validate on these photos, instead of holding out part of DATA.")
@flags.ways
@flags.shots
@flags.queries
@option("--episodes N", "How many episodes to train for.", type=int)
@option("--minutes M", "How long to train instead, including preparation.", type=float)
@flags.seed
@option("--resume", "Continue the interrupted run in --out.")
@flags.options
@flags.force
@flags.strict
@flags.device
def episode_train(data: str, out: str, **chosen: Any) -> None:
    """Train a model on many classes, so that it tells new ones apart better.

    It trains a head (protonet by default) and the last blocks of the backbone.
    """
    from fewvit.training.budget import counting_from_launch

    # torch maps a large tensor afresh at each step. In small pages, that can take a third of it.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    with counting_from_launch():
        summary = flags.call(fewvit.train, data, out, **chosen).summary
    say_json({"model": out, **summary})
    say(f"Saved {out} after {plural(summary['episodes'], 'episode')}. {summary['verdict']}")


class ComparingCommand(flags.Command):
    """Here a repeat would be taken for something to compare."""

    def repeated(self, flag: str) -> None:
        raise FewvitError(
            f"{flag} is given more than once. Only --model, --backbone and --head repeat. To "
            "compare shots, write --shots 1,5. To compare an option's values, write --head "
            "NAME,KEY=VALUE for each."
        )


@main.command(cls=ComparingCommand)
@flags.data
@option("--model MODEL", "A trained model to compare. May be repeated.", multiple=True)
@option("--backbone B", "A pretrained backbone to compare. May be repeated.", multiple=True)
@option(
    "--head H[,KEY=VALUE...]",
    "A head and its options, to try on each model and backbone. May be repeated.",
    multiple=True,
)
@option("--test DATA", "Draw the queries from these photos, and only the support from DATA.")
@option("--base DATA", "Photos of other classes, for heads that use their statistics.")
@flags.ways
@option("--shots K[,K...]", "Labelled images per class: numbers or ranges. 0 goes by class names.")
@flags.queries
@option(
    "--imbalance A",
    "Give classes uneven numbers of queries. Lower is more uneven, and 2 is usual.",
    type=float,
)
@option("--names", "Use what the class names mean beside the photos, with SigLIP by default.")
@option(
    "--turns/--no-turns",
    "Treat quarter turns as further classes.  [default: as a model's test_turns says]",
    default=None,
)
@option("--episodes N", "How many episodes, for each seed.  [default: 600]", type=int)
@flags.seed
@option("--seeds N", "Pool so many seeds, counting up from --seed.  [default: 1]", type=flags.COUNT)
@flags.options
@option("--table", "Print Markdown, CSV or LaTeX, with the command that makes it again.", type=FORM)
@option("--plot FILE", "Draw accuracy against shots, in this PNG file.")
@flags.force
@flags.strict
@flags.device
def episode_eval(data: str, plot: str | None, force: bool, **chosen: Any) -> None:
    """Compare heads, models and backbones on the same episodes.

    An episode is a small task: name some photos, given a few labelled ones. By default it has 5
    classes, with 1 labelled photo each.
    """
    from fewvit.evaluation import tables
    from fewvit.evaluation.shots_plot import plotting

    if (form := chosen.pop("table")) and wants_json():
        raise FewvitError("Give --table or --json, not both.")
    given = {name: value for name, value in chosen.items() if value != ()}
    with plotting(plot, force) as draw:
        rows = flags.call(fewvit.episode_eval, data, heads=given.pop("head", ()), **given)
        say_json(*rows)
        if form:
            click.echo(lines_of(tables.WRITERS[form](rows, _command(data, form, chosen, rows))))
        else:
            say(tables.protocol_of(rows))
            table(tables.cells_of(rows))
            say(tables.CAVEAT)
        draw(rows)


def _command(data: str, form: str, chosen: dict[str, Any], rows: list[dict[str, Any]]) -> str:
    """Spell out the defaults too, since some follow from the data."""
    row = rows[0] | {"shots": ",".join(dict.fromkeys(row["shots"] for row in rows))}
    repeated = ("--model", "--backbone", "--head", "-o")
    given = [(flag, value) for flag in repeated for value in chosen[flag.lstrip("-")]]
    given += [("--label-column", chosen["label_column"])]
    given += [(f"--{name}", chosen[name]) for name in ("test", "base", "seeds", "imbalance")]
    given += [(f"--{name}", row[name]) for name in ("ways", "shots", "queries", "episodes", "seed")]
    words = [word for flag, value in given if value is not None for word in (flag, str(value))]
    switches = {
        "--names": chosen["names"],
        "--turns": row["turns"],
        "--no-turns": chosen["turns"] is False,
        "--skip-bad": not chosen["strict"],
    }
    words += [flag for flag, is_on in switches.items() if is_on]
    return shlex.join(["fewvit", "episode-eval", data, *words, "--table", form])


@main.command()
def recipes() -> None:
    """List the built-in recipes."""
    found = [{"name": name, "head": None, **read_recipe(name)} for name in recipe_files()]
    say_json(*found)
    table((recipe["name"], recipe["head"] or "", recipe["description"]) for recipe in found)


@main.command()
@flags.data
@option("--embed", "Also find near-duplicates and likely wrong labels.")
@flags.model
@flags.backbone
@flags.head
@flags.options
@option("--strict", "Exit with an error if anything is found.")
@flags.device
def check(data: str, strict: bool, **chosen: Any) -> None:
    """Show how DATA is read, and list its problems. It changes nothing."""
    say_json(result := flags.call(fewvit.check, data, **chosen))
    count = f"{plural(result['images'], 'readable image')} in {plural(result['classes'], 'class')}."
    for warning in result["warnings"]:
        log.warning(warning)
    say(f"{count} No problems found." if result["ok"] else count)
    for key, (title, describe) in FINDINGS.items():
        if found := result.get(key):
            say(f"{title}:")
            for item in found.items() if isinstance(found, dict) else found:
                say(f"  {describe(item)}")
    if strict and not result["ok"]:
        raise FewvitError(f"{data} has problems (fatal under --strict).")
