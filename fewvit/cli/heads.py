"""`fewvit heads ...`."""

from typing import Any

import click

from fewvit.cli import flags
from fewvit.cli.output import report, say, say_json, table
from fewvit.errors import FewvitError, plural
from fewvit.heads import registry
from fewvit.options import describe


@click.group()
def heads() -> None:
    """List, create and check heads, the plugins that hold few-shot methods."""


@heads.command("list", cls=flags.Command)
@click.option("--options", "with_options", is_flag=True, help="Show each head's options too.")
@flags.supply_head
@flags.as_json
def list_heads(with_options: bool, head: str | None, as_json: bool) -> None:
    """List the installed heads, with the package and summary of each."""
    if head:
        registry.find(head)
    rows: list[tuple[str, ...]] = []
    for plugin in registry.plugins():
        record = _describe(plugin)
        if as_json:
            say_json(record)
        rows.append(
            (
                plugin.name,
                plugin.provider,
                f"BROKEN: {record['error']}" if record["error"] else record["summary"],
            )
        )
        if with_options:
            rows += [
                ("", "", f"-o {k}={o['default']}  ({o['type']})")
                for k, o in record["options"].items()
            ]
    if not as_json:
        table(rows)


def _describe(plugin: registry.Plugin) -> dict[str, Any]:
    record: dict[str, Any] = {"name": plugin.name, "provider": plugin.provider}
    try:
        registry.find(plugin.name)  # Raises if two providers claim the name.
        options = {
            k: {"type": describe(o.kind), "default": o.default} for k, o in plugin.options().items()
        }
        return record | {"summary": plugin.summary(), "error": None, "options": options}
    except FewvitError as error:
        return record | {"summary": "", "error": str(error), "options": {}}


@heads.command(cls=flags.Command)
@click.argument("name")
@flags.out("DIR")
@flags.force
@flags.as_json
def new(name: str, out: str, force: bool, as_json: bool) -> None:
    """Write an installable package with a working head and its test."""
    from fewvit.heads.scaffold import write_package

    module = write_package(name, out, force)
    text = (
        f"Wrote {module}. Next: pip install -e {module.absolute().parent} && fewvit "
        f"heads check {name}"
    )
    report(as_json, {"name": name, "module": str(module)}, text)


@heads.command(cls=flags.Command)
@click.argument("name")
@flags.options
@flags.as_json
def check(name: str, pairs: tuple[str, ...], as_json: bool) -> None:
    """Test that a head follows the contract. NAME may also be FILE.py:Class or module:Class."""
    from fewvit.training.conformance.suite import broken_rules, run_rules

    results = flags.call(run_rules, name, pairs=pairs)
    broken = broken_rules(results)
    if as_json:
        say_json({"head": name, "rules": results, "passed": not any(results.values())})
    else:
        for rule, problem in results.items():
            verdict = "FAIL" if rule in broken else "skip" if problem else "ok"
            say(f"{verdict:4}  {rule}" + (f": {problem}" if problem else ""))
    if broken:
        raise FewvitError(f"{name} breaks {plural(len(broken), 'rule')}: {', '.join(broken)}.")
