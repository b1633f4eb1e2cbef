"""Choosing where to compute, and in what precision."""

import os
from collections.abc import Callable, Sequence

import numpy as np
import torch

from fewvit.encoders.engine import Engine
from fewvit.errors import FewvitError


def choose_device(name: str = "auto") -> torch.device:
    """Return the named device. `auto` takes CUDA, then MPS, then the CPU."""
    present = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if name == "auto":
        name = next((kind for kind, count in present.items() if count), "cpu")
    if name == "cpu":
        return torch.device("cpu")
    kind, _, number = name.partition(":")
    if kind not in present or not (number or "0").isdecimal():
        raise FewvitError(f"Unknown device {name!r}. Choose auto, cpu, cuda, cuda:N or mps.")
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if index >= present[kind]:
        raise FewvitError(
            f"There is no GPU {name!r}: torch sees {present[kind]} {kind} devices. "
            "Use --device cpu."
        )
    return torch.device(kind, index)


def half_precision(device: torch.device) -> torch.dtype | None:
    """Return the 16-bit type that this device computes faster than float32, if any."""
    if device.type == "cpu":
        # Intel's bfloat16 is slower than its float32, until AMX. Only AMD has SSE4a.
        has: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
        faster = has.get("amx_bf16") or (has.get("avx512_bf16") and has.get("sse4a"))
        return torch.bfloat16 if faster else None
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float16


def autocast(device: torch.device, enabled: bool) -> torch.autocast:
    dtype = half_precision(device)
    return torch.autocast(device.type, dtype, enabled=enabled and dtype is not None)


def torch_engine(
    forward: Callable[[torch.Tensor], Sequence[torch.Tensor]],
    device: torch.device,
    half: bool,
    fingerprint: str,
    batch: int,
) -> Engine:
    @torch.no_grad()
    def run(pixels: np.ndarray) -> list[np.ndarray]:
        with autocast(device, enabled=half):
            outputs = forward(torch.from_numpy(pixels).to(device))
        return [vectors.float().cpu().numpy().copy() for vectors in outputs]

    precision = half and half_precision(device)
    return Engine(run, fingerprint and f"{fingerprint} {device.type} {precision}", batch)
