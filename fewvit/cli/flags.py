"""Flags that several commands share, and what every command does with its flags."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import click

from fewvit.errors import FewvitError, log
from fewvit.options import parse_pairs

Decorator = Callable[[Any], Any]
COUNT = click.IntRange(min=1)
OWN_HEAD = "The code of the file's head, if that is not installed."


def option(usage: str, text: str, **rest: Any) -> Decorator:
    """`usage` is as the help shows it: a switch alone, or a flag and what it takes."""
    flag, _, metavar = usage.partition(" ")
    is_switch = not metavar and "type" not in rest
    return click.option(flag, help=text, metavar=metavar or None, is_flag=is_switch or None, **rest)


device = option(
    "--device TEXT", "Where to compute: auto, cpu, cuda, cuda:N or mps.", default="auto"
)
force = option("--force", "Replace an earlier output of this command.")
strict = option(
    "--strict/--skip-bad", "Stop at wrong data, or go on without the bad files.", default=True
)
seed = option("--seed", "The seed of all random choices.  [default: 0]", type=click.IntRange(min=0))
ways = option("--ways N", "Classes per episode: a number, or a range such as 5-20.")
shots = option("--shots K", "Labelled images per class in an episode: a number or a range.")
queries = option("--queries Q", "Images to name per class in an episode.", type=COUNT)
model = option("--model MODEL", "Use this model from episode-train in place of a backbone.")
backbone = option(
    "--backbone B",
    "The pretrained network: a Hugging Face name, a checkpoint folder or a timm name.",
)
recipe = option(
    "--recipe NAME|FILE",
    "Take settings from a built-in recipe (see `fewvit recipes`) or a TOML file.",
)
label_column = option(
    "--label-column NAME",
    "The label file's column of labels. The word none ignores label files in a folder.",
)
unknown = option(
    "--unknown DATA", "Photos of classes that the index does not have, or of faulty parts."
)
head = option(
    "--head H",
    "The few-shot method: a name from `fewvit heads list`, FILE.py:Class or module:Class.",
)
supply_head = option("--head FILE.py:Class", OWN_HEAD)
options = option(
    "-o KEY=VALUE", "A setting, or an option of the head. May be repeated.", multiple=True
)
index = click.argument("path", metavar="INDEX")
images = click.argument("images", nargs=-1, required=True, metavar="IMAGE_OR_FOLDER...")
images_or_videos = click.argument(
    "images", nargs=-1, required=True, metavar="IMAGE_FOLDER_OR_VIDEO..."
)
every = option(
    "--every SECONDS",
    "Take one frame of a video so often.  [default: every frame]",
    type=click.FloatRange(min=0),
)
tune = option("--tune", "Train on these photos, and keep the result if it helps.")
minutes = option("--minutes M", "The time limit of --tune.  [default: 5]", type=float)
precision = option(
    "--precision",
    "The least exact number format that the network may run in. auto tries them on your photos.",
    type=click.Choice(["auto", "fp32", "bf16", "int8"]),
)
unlabelled = option(
    "--unlabelled PHOTOS", "Also learn from this folder or zip of photos that have no labels."
)
keep_photos = option("--keep-photos", "Store the photos too, so that a rebuild needs no originals.")


class Command(click.Command):
    """It takes `--json`, unless it has no result to print."""

    def __init__(self, *, params: list[click.Parameter], json: bool = True, **rest: Any) -> None:
        as_json = click.Option(["--json", "as_json"], is_flag=True, help="Print JSON.")
        super().__init__(params=[*params, as_json] if json else params, **rest)

    def invoke(self, ctx: click.Context) -> Any:
        ctx.meta["as_json"] = ctx.params.pop("as_json", False)
        return super().invoke(ctx)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """click keeps the last value of a repeated flag, and says nothing."""
        values, _, order = self.make_parser(ctx).parse_args(list(args))
        for flag, count in Counter(order).items():
            if count > 1 and isinstance(flag, click.Option) and not (flag.multiple or flag.is_flag):
                self.repeated(flag.opts[0])
        pairs = values["o"] if any("-o" in flag.opts for flag in order) else []
        for key, count in Counter(key for pair in pairs for key in parse_pairs([pair])).items():
            if count > 1:
                self.repeated(f"-o {key}")
        return super().parse_args(ctx, args)

    def repeated(self, flag: str) -> None:
        log.warning(f"{flag} is given more than once, and only the last one counts.")


def data(command: Any) -> Any:
    return click.argument("data")(label_column(command))


def out(metavar: str) -> Decorator:
    return option(f"--out {metavar}", "Where to write.", required=True)


def call(function: Callable[..., Any], *arguments: Any, o: Sequence[str] = (), **flags: Any) -> Any:
    """Call the Python API with the flags that were given, and the -o pairs beside them."""
    given = {name: value for name, value in flags.items() if value is not None}
    parameters = inspect.signature(function).parameters
    options = parse_pairs(o)
    for key, value in options.items():
        if key in parameters or key in given or key == "cls":
            raise FewvitError(
                f"{key} has its own flag or argument. Use that instead of -o {key}={value}."
            )
    return function(*arguments, **given, **options)
