"""Flags that several commands share."""

import inspect
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import fewvit
from fewvit.errors import FewvitError, log
from fewvit.settings.options import parse_pairs

device = click.option(
    "--device", default="auto", show_default=True, help="auto, cpu, cuda, cuda:N or mps."
)
force = click.option("--force", is_flag=True, help="Replace what fewvit wrote there before.")
strict = click.option("--strict", is_flag=True, help="Stop instead of leaving anything out.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
seed = click.option(
    "--seed", type=click.IntRange(min=0), help="Seeds everything random.  [default: 0]"
)
ways = click.option("--ways", metavar="N", help="Classes an episode, or a range such as 5-20.")
shots = click.option("--shots", metavar="K", help="Support images a class, or a range.")
queries = click.option(
    "--queries", type=click.IntRange(min=1), metavar="Q", help="Query images a class."
)
model = click.option("--model", metavar="MODEL", help="Embed with this trained model.")
backbone = click.option(
    "--backbone", metavar="B", help="A hub name, checkpoint folder or timm name."
)
recipe = click.option("--recipe", metavar="NAME|FILE", help="Settings from a TOML recipe.")
label_column = click.option(
    "--label-column",
    metavar="NAME",
    help="The column of a label file that holds the labels. Give none to use folder names instead.",
)
unknown = click.option("--unknown", metavar="DATA", help="Images of classes that are not enrolled.")
head = click.option("--head", metavar="H", help="A head's name, FILE.py:Class or module:Class.")
supply_head = click.option(
    "--head", metavar="FILE.py:Class", help="Supply a head that is not installed."
)
options = click.option(
    "-o", "pairs", multiple=True, metavar="KEY=VALUE", help="A setting or a head's option."
)
index = click.argument("path", metavar="INDEX")
tune = click.option("--tune", is_flag=True, help="Learn from these photos too, if that helps.")
minutes = click.option(
    "--minutes", type=float, metavar="M", help="The most that --tune takes.  [default: 5]"
)
precision = click.option(
    "--precision",
    type=click.Choice(["auto", "fp32", "int8"]),
    help="auto takes int8 if it agrees with fp32 and is faster.",
)
keep_photos = click.option(
    "--keep-photos",
    is_flag=True,
    help="Store the photos too, so that a rebuild needs no originals.",
)


class Command(click.Command):
    """click keeps the last value of a repeated flag, and says nothing."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        values, _, order = self.make_parser(ctx).parse_args(list(args))
        for flag, count in Counter(order).items():
            if count > 1 and isinstance(flag, click.Option) and not (flag.multiple or flag.is_flag):
                self.repeated(flag.opts[0])
        pairs = values["pairs"] if any("-o" in flag.opts for flag in order) else []
        for key, count in Counter(key for pair in pairs for key in parse_pairs([pair])).items():
            if count > 1:
                self.repeated(f"-o {key}")
        return super().parse_args(ctx, args)

    def repeated(self, flag: str) -> None:
        log.warning(f"{flag} is given more than once, and only the last one counts.")


class ComparingCommand(Command):
    """Here a repeat would be taken for something to compare."""

    def repeated(self, flag: str) -> None:
        raise FewvitError(
            f"{flag} is given more than once. Only --model, --backbone and --head repeat. To "
            "compare an option's values, write --head NAME,KEY=VALUE for each."
        )


def data(command: Any) -> Any:
    return click.argument("data")(label_column(command))


def require_label(index: "fewvit.Index", label: str, photos: tuple[str, ...]) -> None:
    """Catch a forgotten LABEL, whose place the first photo or folder has taken."""
    from fewvit.data.images import SUFFIXES, is_image

    is_photo = os.path.isfile(label) and (Path(label).suffix.lower() in SUFFIXES or is_image(label))  # noqa: PTH113
    if not photos and not os.path.exists(label):  # noqa: PTH110
        raise click.UsageError(f"The photos are missing. Give them after the label {label!r}.")
    if not photos or (is_photo and not index.classes(label=label)["total"]):
        raise FewvitError(
            f"The label is missing: {label} is {'an image file' if is_photo else 'a path'}. Give "
            "the label first, and then the photos."
        )


def out(metavar: str) -> Callable[[Any], Any]:
    return click.option("--out", required=True, metavar=metavar, help="Where to write.")


def call(
    function: Callable[..., Any], *arguments: Any, pairs: tuple[str, ...] = (), **flags: Any
) -> Any:
    """Call the Python API with the flags that were given, and the -o pairs beside them."""
    given = {name: value for name, value in flags.items() if value is not None}
    parameters = inspect.signature(function).parameters
    options = parse_pairs(pairs)
    for key, value in options.items():
        if key in parameters or key in given or key == "cls":
            raise FewvitError(
                f"{key} has its own flag or argument. Use that instead of -o {key}={value}."
            )
    return function(*arguments, **given, **options)
