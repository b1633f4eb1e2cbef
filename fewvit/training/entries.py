"""What a comparison compares: each head, on each model and backbone."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fewvit.errors import FewvitError
from fewvit.files import PathLike
from fewvit.heads import registry
from fewvit.heads.contract import Head
from fewvit.networks.model import Model
from fewvit.networks.pairing import DEFAULT_HEAD
from fewvit.options import parse_pairs

HeadChoice = str | type[Head] | tuple[str | type[Head], Mapping[str, Any]]
ModelChoice = Model | PathLike


@dataclass(frozen=True)
class Entry:
    """A head with its network. Nothing in it depends on the other entries."""

    plugin: registry.Plugin
    options: dict[str, Any]  # The head's own, and backbone settings.
    model: Model | None
    model_name: str | None

    @property
    def title(self) -> str:
        """The head and its options, as `--head` takes them."""
        shown = {k: str(v).lower() if isinstance(v, bool) else v for k, v in self.options.items()}
        shown.pop("backbone", None)
        return ",".join([self.plugin.name, *(f"{key}={value}" for key, value in shown.items())])


def list_entries(
    heads: Sequence[HeadChoice],
    models: ModelChoice | Sequence[ModelChoice] | None,
    options: Mapping[str, Any],
    device: str,
) -> list[Entry]:
    """A shared option goes to each head that takes it, unless the head has its own value."""
    named = [_parse(head) for head in _listed(heads)]  # First, since a model may need their code.
    shared = {name: value for name, value in options.items() if name != "backbone"}
    entries = []
    for number, choice in enumerate(_listed(models), 1):
        model = choice if isinstance(choice, Model) else Model.load(choice, device=device)
        name = f"model {number}" if isinstance(choice, Model) else os.fspath(choice)
        for plugin, own in named or [(model.spec.plugin(), {})]:
            entries.append(Entry(plugin, own, model, name))
    backbones = [{"backbone": os.fspath(name)} for name in _listed(options.get("backbone"))]
    for backbone in backbones if backbones or entries else [{}]:
        for plugin, own in named or [(registry.find(DEFAULT_HEAD), {})]:
            entries.append(Entry(plugin, backbone | own, None, None))
    return _with_shared(entries, shared)


def _with_shared(entries: list[Entry], shared: Mapping[str, Any]) -> list[Entry]:
    of_heads = {name for entry in entries for name in entry.plugin.options()}
    completed = []
    for entry in entries:
        others = of_heads - entry.plugin.options().keys()
        options = {k: v for k, v in shared.items() if k not in others} | entry.options
        entry.plugin.separate(options)  # So that a mistake stops it before any work.
        completed.append(Entry(entry.plugin, options, entry.model, entry.model_name))
    return completed


def _listed(choices: Any) -> list[Any]:
    if isinstance(choices, str) or not isinstance(choices, Iterable):
        return [] if choices is None else [choices]
    return list(choices)


def _parse(choice: HeadChoice) -> tuple[registry.Plugin, dict[str, Any]]:
    if isinstance(choice, tuple):
        return registry.find(choice[0]), dict(choice[1])
    if not isinstance(choice, str):
        return registry.find(choice), {}
    head, *pairs = re.split(r",(?=\s*[\w-]+\s*=)", choice)  # A path or a value may hold commas.
    if "," in head.rpartition(":")[2]:
        raise FewvitError(
            f"Cannot read --head {choice}. Write options as --head NAME,KEY=VALUE, and repeat "
            "--head for another head."
        )
    options = parse_pairs(pairs)
    if len(options) < len(pairs):
        raise FewvitError(f"--head {choice} gives an option twice. Repeat --head to compare both.")
    if "seed" in options:
        raise FewvitError(f"Every head gets the same seed. Give --seed, and not --head {choice}.")
    return registry.find(head), options
