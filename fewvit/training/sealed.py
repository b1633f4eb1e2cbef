"""Unfinished work on disk: a record and its tensors in one safetensors file, with a checksum."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from fewvit.errors import first_line
from fewvit.runtime.cache import digest
from fewvit.system.files import write_whole
from fewvit.system.outputs import begins_with
from fewvit.system.tensors import hash_tensors, pack_tensors

VERSION = 2  # Raise it when the same record would go on differently.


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
