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
from fewvit.options import parse_pairs

device = click.option(
    "--device",
    default="auto",
    show_default=True,
    help="Where to compute: auto, cpu, cuda, cuda:N or mps.",
)
force = click.option("--force", is_flag=True, help="Replace an earlier output of this command.")
strict = click.option(
    "--strict", is_flag=True, help="Stop with an error instead of leaving out or merging any data."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
seed = click.option(
    "--seed", type=click.IntRange(min=0), help="The seed of all random choices.  [default: 0]"
)
ways = click.option(
    "--ways", metavar="N", help="Classes per episode: a number, or a range such as 5-20."
)
shots = click.option(
    "--shots", metavar="K", help="Labelled images per class in an episode: a number or a range."
)
queries = click.option(
    "--queries",
    type=click.IntRange(min=1),
    metavar="Q",
    help="Images to name per class in an episode.",
)
model = click.option(
    "--model", metavar="MODEL", help="Use this model from episode-train in place of a backbone."
)
backbone = click.option(
    "--backbone",
    metavar="B",
    help="The pretrained network: a Hugging Face name, a checkpoint folder or a timm name.",
)
recipe = click.option(
    "--recipe",
    metavar="NAME|FILE",
    help="Take settings from a built-in recipe (see `fewvit recipes`) or a TOML file.",
)
label_column = click.option(
    "--label-column",
    metavar="NAME",
    help="The label file's column of labels. The word none ignores label files in a folder.",
)
unknown = click.option(
    "--unknown", metavar="DATA", help="Photos of classes that the index does not have."
)
head = click.option(
    "--head",
    metavar="H",
    help="The few-shot method: a name from `fewvit heads list`, FILE.py:Class or module:Class.",
)
supply_head = click.option(
    "--head", metavar="FILE.py:Class", help="The code of the file's head, if that is not installed."
)
options = click.option(
    "-o",
    "pairs",
    multiple=True,
    metavar="KEY=VALUE",
    help="A setting, or an option of the head. May be repeated.",
)
index = click.argument("path", metavar="INDEX")
tune = click.option(
    "--tune", is_flag=True, help="Train on these photos, and keep the result if it helps."
)
minutes = click.option(
    "--minutes", type=float, metavar="M", help="The time limit of --tune.  [default: 5]"
)
precision = click.option(
    "--precision",
    type=click.Choice(["auto", "fp32", "int8"]),
    help="The number format of the network. auto picks int8 if that is accurate and faster.",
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
    from fewvit.images.decoding import SUFFIXES, is_image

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
