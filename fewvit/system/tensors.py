"""Hashing and storing named tensors."""

import hashlib
from collections.abc import Mapping

import safetensors.torch
import torch


def hash_tensors(tensors: Mapping[str, torch.Tensor]) -> str:
    state = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        state.update(name.encode())
        state.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()


def pack_tensors(
    tensors: Mapping[str, torch.Tensor], metadata: dict[str, str] | None = None
) -> bytes:
    """Return a safetensors file. The copies let tensors share memory or have any layout."""
    layout = torch.contiguous_format
    copies = {name: t.detach().cpu().clone(memory_format=layout) for name, t in tensors.items()}
    return safetensors.torch.save(copies, metadata)
