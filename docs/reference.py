"""Print docs/reference.md from the commands and settings themselves: `make reference`."""

from collections.abc import Iterator
from dataclasses import fields

import click

from fewvit.cli import main
from fewvit.options import describe
from fewvit.settings import Settings

INTRODUCTION = """\
# Command and settings reference

`make reference` generates this page from the code. Commands print results to standard output, and
progress and warnings to standard error. [JSON output](json.md) lists the keys of `--json`.
"""


def commands(
    group: click.Group = main, path: str = "fewvit"
) -> Iterator[tuple[str, click.Command]]:
    for name, command in sorted(group.commands.items()):
        if isinstance(command, click.Group):
            yield from commands(command, f"{path} {name}")
        else:
            yield f"{path} {name}", command


def lines() -> Iterator[str]:
    yield INTRODUCTION
    for path, command in commands():
        context = click.Context(
            command, info_name=path, terminal_width=100, help_option_names=[], show_default=True
        )
        yield f"## {path}\n\n```text\n{command.get_help(context)}\n```\n"
    yield "## Settings\n\nGive these as `-o KEY=VALUE`, in a recipe, or as keyword arguments.\n"
    yield "| Setting | Takes | Default | Meaning |\n|---|---|---|---|"
    for entry in fields(Settings):
        default = str(entry.default).lower()
        takes = describe(entry.type)
        if high := entry.metadata["high"]:
            takes += f", up to {high:,}"
        yield f"| `{entry.name}` | {takes} | {default} | {entry.metadata['help']} |"


if __name__ == "__main__":
    print("\n".join(lines()))
