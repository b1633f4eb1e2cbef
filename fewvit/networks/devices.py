"""Choosing where to compute, and in what precision."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import platform
import sys
from typing import TYPE_CHECKING

from fewvit.errors import FewvitError

if TYPE_CHECKING:
    import torch


def gpu_likely() -> bool:
    """Guess without importing torch, which takes seconds."""
    if importlib.util.find_spec("torch") is None:
        return False
    apple = (platform.system(), platform.machine()) == ("Darwin", "arm64")
    return apple or _cuda_devices() > 0


def _cuda_devices() -> int:
    """Ask NVIDIA's driver, which knows of CUDA_VISIBLE_DEVICES and of a container's share."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def choose_device(name: str = "auto") -> torch.device:
    """Return the named device. `auto` takes CUDA, then MPS, then the CPU."""
    import torch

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
    import torch

    if device.type == "cpu":
        # Intel's bfloat16 is slower than its float32, until AMX. Only AMD has SSE4a.
        has: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
        faster = has.get("amx_bf16") or (has.get("avx512_bf16") and has.get("sse4a"))
        return torch.bfloat16 if faster else None
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float16


def autocast(device: torch.device, enabled: bool) -> torch.autocast:
    import torch

    dtype = half_precision(device)
    return torch.autocast(device.type, dtype, enabled=enabled and dtype is not None)
