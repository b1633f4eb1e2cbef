"""`fewvit episode-eval`."""

import shlex
from typing import Any

import click

import fewvit
from fewvit.cli import flags
from fewvit.cli.output import lines_of, say, say_json, table
from fewvit.errors import FewvitError


@click.command("episode-eval", cls=flags.ComparingCommand)
@flags.data
@click.option(
    "--model", multiple=True, metavar="MODEL", help="A trained model to compare. May be repeated."
)
@click.option(
    "--backbone",
    multiple=True,
    metavar="B",
    help="A pretrained backbone to compare. May be repeated.",
)
@click.option(
    "--head",
    "heads",
    multiple=True,
    metavar="H[,KEY=VALUE...]",
    help="A head and its options, to try on each model and backbone. May be repeated.",
)
@click.option(
    "--base", metavar="DATA", help="Photos of other classes, for heads that use their statistics."
)
@flags.ways
@flags.shots
@flags.queries
@click.option(
    "--imbalance",
    type=float,
    metavar="A",
    help="Give classes uneven numbers of queries. Lower is more uneven, and 2 is usual.",
)
@click.option("--episodes", type=int, metavar="N", help="How many episodes.  [default: 600]")
@flags.seed
@flags.options
@click.option(
    "--table",
    "form",
    type=click.Choice(["md", "csv", "tex"]),
    help="Print Markdown, CSV or LaTeX, with the command that makes it again.",
)
@flags.strict
@flags.device
@flags.as_json
def episode_eval(data: str, form: str | None, as_json: bool, **chosen: Any) -> None:
    """Compare heads, models and backbones on the same episodes.

    An episode is a small task: name some photos, given a few labelled ones. By default it has 5
    classes, with 1 labelled photo each.
    """
    from fewvit.evaluation import tables

    if form and as_json:
        raise FewvitError("Give --table or --json, not both.")
    given = {name: value for name, value in chosen.items() if value != ()}
    rows = flags.call(fewvit.episode_eval, data, **given)
    if as_json:
        for row in rows:
            say_json(row)
    elif form:
        click.echo(lines_of(tables.WRITERS[form](rows, _command(data, form, chosen, rows[0]))))
    else:
        say(tables.protocol_of(rows[0]))
        table(tables.cells_of(rows))
        say(tables.CAVEAT)


def _command(data: str, form: str, chosen: dict[str, Any], row: dict[str, Any]) -> str:
    """Spell out the defaults too, since some follow from the data."""
    repeated = {"--model": "model", "--backbone": "backbone", "--head": "heads", "-o": "pairs"}
    given = [(flag, value) for flag, name in repeated.items() for value in chosen[name]]
    given += [("--label-column", chosen["label_column"])]
    given += [("--base", chosen["base"]), ("--imbalance", row["imbalance"])]
    given += [(f"--{name}", row[name]) for name in ("ways", "shots", "queries", "episodes", "seed")]
    words = [word for flag, value in given if value is not None for word in (flag, str(value))]
    return shlex.join(["fewvit", "episode-eval", data, *words, "--table", form])
