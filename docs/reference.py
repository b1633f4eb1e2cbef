"""Print docs/reference.md from the commands and settings themselves: `make reference`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import fields

import click

from fewvit.cli import main
from fewvit.options import describe
from fewvit.settings import Settings

INTRODUCTION = """\
# Commands and settings

`make reference` generates this page, and `fewvit COMMAND --help` says more. Results go to standard
output, and progress and warnings to standard error. Every command but `serve` takes
[`--json`](json.md). [Shared flags](#shared-flags) are explained once, below.

## Commands
"""


def commands(
    group: click.Group = main, path: str = "fewvit"
) -> Iterator[tuple[str, click.Command]]:
    for name, command in sorted(group.commands.items()):
        if isinstance(command, click.Group):
            yield from commands(command, f"{path} {name}")
        else:
            yield f"{path} {name}", command


def flags_of(command: click.Command) -> list[click.Option]:
    return [p for p in command.params if isinstance(p, click.Option) and p.name != "as_json"]


def help_of(flag: click.Option) -> tuple[str, str]:
    usage, text = flag.get_help_record(click.Context(main, show_default=True)) or ("", "")
    return usage.replace(" / ", "/"), text.replace("  [", " [")


def described(flag: click.Option) -> str:
    return "- `{}` {}".format(*help_of(flag))


def lines() -> Iterator[str]:
    """A flag that means the same in several commands is explained once."""
    uses = Counter(described(flag) for _, command in commands() for flag in flags_of(command))
    yield INTRODUCTION
    for path, command in commands():
        _, *arguments = command.collect_usage_pieces(click.Context(command))
        shared = [flag for flag in flags_of(command) if uses[described(flag)] > 1]
        names = (("{}" if flag.required else "[{}]").format(help_of(flag)[0]) for flag in shared)
        yield f"**`{' '.join([path, *arguments, *names])}`**\n\n{command.get_short_help_str(200)}\n"
        if own := [text for text in map(described, flags_of(command)) if uses[text] == 1]:
            yield "\n".join(own) + "\n"
    yield "## Shared flags\n"
    yield from sorted(text for text, count in uses.items() if count > 1)
    yield "\n## Settings\n\nGive these as `-o KEY=VALUE`, in a recipe, or as keyword arguments.\n"
    for entry in fields(Settings):
        takes = describe(entry.type)
        if high := entry.metadata["high"]:
            takes += f", up to {high:,}"
        yield f"- `{entry.name}={str(entry.default).lower()}` {entry.metadata['help']} ({takes})."


if __name__ == "__main__":
    print("\n".join(lines()))
