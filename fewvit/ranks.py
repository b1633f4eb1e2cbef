"""The processes that torchrun started. Without torchrun there is one, and nothing to agree on."""

from __future__ import annotations

import atexit
import gc
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import torch

Value = TypeVar("Value")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the process that writes and prints."""
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Return every process's value. They all must call it, so it is a barrier too."""
        values = [value] * self.count
        if self.count > 1:
            import torch.distributed

            torch.distributed.all_gather_object(values, value)
        return values


ALONE = Ranks()


def current() -> Ranks:
    if "RANK" not in os.environ or "MASTER_ADDR" not in os.environ:
        return ALONE
    return Ranks(int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", 1)))


def join(device: torch.device) -> Ranks:
    """Connect to the other processes, if there are any."""
    import torch.distributed as distributed

    ranks = current()
    if ranks.count > 1 and not distributed.is_initialized():
        # Imported any later, this would keep the group alive as its functions' default argument.
        import torch.distributed.nn

        if device.type == "cuda":
            torch.cuda.set_device(device)
        # With both backends, `gather` travels over gloo and never waits for the GPU.
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, timeout=timedelta(hours=2))
        atexit.register(_leave)
    return ranks


def _leave() -> None:
    """End the group's threads. One that frees a tensor while Python exits aborts the process.

    They end only when nothing refers to the group, and DistributedDataParallel does, from a cycle.
    """
    import torch.distributed as distributed

    gc.collect()
    if distributed.is_initialized():
        distributed.destroy_process_group()
