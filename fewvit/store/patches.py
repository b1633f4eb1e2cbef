"""Each class's memory of patches, to and from its blob."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from fewvit.store.reader import Reader
from fewvit.store.writer import Writer

PREFIX = "good patches/"


class PatchMemory(NamedTuple):
    codes: np.ndarray  # As those of `Patches`.
    radius: np.ndarray  # No patch that it was chosen from lies farther from it.
    distances: np.ndarray  # Of the photos that are kept whole, each without its own patches.
    hashes: np.ndarray  # Of those photos: (photos, 32) bytes.
    source: np.ndarray  # The SHA-256 of the class's photos and their groups.

    @property
    def judged(self) -> dict[str, float]:
        """Each of the `distances`, by its photo's hash."""
        hashes = (row.tobytes().hex() for row in self.hashes)
        return dict(zip(hashes, self.distances.tolist(), strict=True))


def read_patch_memory(reader: Reader, class_id: int) -> PatchMemory:
    return PatchMemory(**safetensors.numpy.load(reader.blob(f"{PREFIX}{class_id}")))


def classes_with_patches(reader: Reader) -> set[int]:
    names = (name for name, parts in reader.manifest.ledger.blobs.items() if parts)
    return {int(name.removeprefix(PREFIX)) for name in names if name.startswith(PREFIX)}


def write_patch_memories(writer: Writer, memories: Mapping[int, PatchMemory | None]) -> None:
    """None leaves a class's as it is. A class that is not named loses its own."""
    for class_id in classes_with_patches(writer) - memories.keys():
        writer.put_blob(f"{PREFIX}{class_id}", b"")
    for class_id, memory in memories.items():
        if memory:
            writer.put_blob(f"{PREFIX}{class_id}", safetensors.numpy.save(memory._asdict()))


def clear_patch_memories(writer: Writer) -> None:
    write_patch_memories(writer, {})
    writer.update(limits={})
