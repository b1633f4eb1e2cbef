"""The state of an unfinished run, as one safetensors file with a checksum."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from fewvit.encoders.cache import digest
from fewvit.errors import first_line
from fewvit.files import write_whole
from fewvit.networks.model import Model
from fewvit.outputs import begins_with
from fewvit.tensors import hash_tensors, pack_tensors

NAME = "checkpoint.safetensors"
VERSION = 2  # Raise it when the same record would go on differently.


@dataclass(frozen=True)
class Asked:
    """What a run was given. It resumes only with the same."""

    head: dict[str, Any]
    settings: dict[str, Any]
    chosen: list[str]  # The settings that the user gave. Only the others shrink to fit the data.
    data: str  # A hash of the images and labels.
    model: str | None = None  # The folder of the model that it started from.


@dataclass
class Run:
    """All but the tensors. Sampling and augmentation need no state: `episode` seeds them."""

    asked: Asked
    start: str = ""  # A hash of the untrained model.
    episode: int = 0
    seconds: float = 0.0
    training_began: float = 0.0  # Seconds into the run.
    validated: int = 0
    validation_seconds: float = 0.0
    before: float | None = None
    best: float | None = None
    best_episode: int = 0
    before_scores: list[float] = field(default_factory=list)  # Of each held-out image.
    best_scores: list[float] = field(default_factory=list)
    scaler: dict[str, Any] = field(default_factory=dict)
    log: list[dict[str, Any]] = field(default_factory=list)


def is_in(folder: Path) -> bool:
    return is_sealed(folder / NAME)


def changing_state(model: Model) -> dict[str, Tensor]:
    """Copy what training can change."""
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    return {k: v.to("cpu", copy=True) for k, v in model.state_dict().items() if k not in frozen}


def save(
    folder: Path, run: Run, model: Model, optimizer: torch.optim.Optimizer, best: dict[str, Tensor]
) -> None:
    tensors = {f"now/{name}": value for name, value in changing_state(model).items()}
    tensors |= {f"best/{name}": value for name, value in best.items()}
    for number, state in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{number}/{k}": v for k, v in state.items() if v is not None}
    write(folder / NAME, asdict(run), tensors)


def read_run(folder: Path) -> Run:
    stored, _ = read(folder / NAME)
    return Run(Asked(**stored.pop("asked")), **stored)


def restore(folder: Path, model: Model, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """Load the model and the optimiser, and return the best weights so far."""
    parts: dict[str, dict[str, Tensor]] = {"now": {}, "best": {}, "optimizer": {}}
    for key, tensor in read(folder / NAME)[1].items():
        part, name = key.split("/", 1)
        parts[part][name] = tensor
    model.load_state_dict(model.state_dict() | parts["now"])
    state: dict[int, dict[str, Tensor]] = {}
    for key, tensor in parts["optimizer"].items():
        number, name = key.split("/")
        state.setdefault(int(number), {})[name] = tensor
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return parts["best"]


class BrokenSealError(Exception):
    """The file is not as this release wrote it."""


def write(path: Path, record: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
    stored = {"format": VERSION, "record": record, "checksum": _checksum(record, tensors)}
    write_whole(path, pack_tensors(tensors, {"fewvit": json.dumps(stored)}))


def read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            stored = json.loads(file.metadata()["fewvit"])
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if stored["format"] != VERSION:
            raise BrokenSealError("another release of fewvit wrote it")
        if stored["checksum"] != _checksum(stored["record"], tensors):
            raise BrokenSealError("it is damaged, and does not match its checksum")
        return stored["record"], tensors
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise BrokenSealError(f"it is damaged ({first_line(error)})") from None


def is_sealed(path: Path) -> bool:
    """A safetensors file starts with its header's length in 8 bytes, and then its metadata."""
    return begins_with(path, b'{"__metadata__":{"fewvit":', offset=8)


def _checksum(record: dict[str, Any], tensors: Mapping[str, Tensor]) -> str:
    return digest(record, hash_tensors(tensors))
