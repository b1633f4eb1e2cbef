"""`fewvit heads ...`."""

from typing import Any

import click

from fewvit.cli import flags
from fewvit.cli.app import main
from fewvit.cli.output import say, say_json, table
from fewvit.errors import FewvitError, plural
from fewvit.heads import registry
from fewvit.options import describe


@main.group()
def heads() -> None:
    """List, create and check heads, the plugins that hold few-shot methods."""


@heads.command("list")
@flags.option("--options", "Show each head's options too.")
@flags.supply_head
def list_heads(options: bool, head: str | None) -> None:
    """List the installed heads, with the package and summary of each."""
    if head:
        registry.find(head)
    rows = []
    for record in map(_describe, registry.plugins()):
        say_json(record)
        summary = f"BROKEN: {record['error']}" if record["error"] else record["summary"]
        rows.append((record["name"], record["provider"], summary))
        for name, option in record["options"].items() if options else ():
            rows.append(("", "", f"-o {name}={option['default']}  ({option['type']})"))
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


@heads.command()
@click.argument("name")
@flags.out("DIR")
@flags.force
def new(name: str, out: str, force: bool) -> None:
    """Write an installable package with a working head and its test."""
    from fewvit.heads.scaffold import write_package

    module = write_package(name, out, force)
    say_json({"name": name, "module": str(module)})
    steps = f"pip install -e {module.absolute().parent} && fewvit heads check {name}"
    say(f"Wrote {module}. Next: {steps}")


@heads.command()
@click.argument("name")
@flags.options
def check(name: str, **chosen: Any) -> None:
    """Test that a head follows the contract. NAME may also be FILE.py:Class or module:Class."""
    from fewvit.evaluation.conformance.suite import broken_rules, run_rules

    results = flags.call(run_rules, name, **chosen)
    broken = broken_rules(results)
    say_json({"head": name, "rules": results, "passed": not any(results.values())})
    for rule, problem in results.items():
        verdict = "FAIL" if rule in broken else "skip" if problem else "ok"
        say(f"{verdict:4}  {rule}" + (f": {problem}" if problem else ""))
    if broken:
        raise FewvitError(f"{name} breaks {plural(len(broken), 'rule')}: {', '.join(broken)}.")
