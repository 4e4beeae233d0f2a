"""What the operating system says about the processor's features."""

from __future__ import annotations

import ctypes
import sys
from itertools import takewhile
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np

from planish.system.cache import Cache, key_of
from planish.system.forks import no_fork

_ARM_FEATURES = {"asimddp": "dotprod", "bf16": "bf16", "i8mm": "i8mm"}
"""Linux's names, and LLVM's."""
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


def llvm_names() -> list[str]:
    """Return the host's triple, processor and features, which are cached: LLVM is slow to load."""
    # NumPy's list is from the processor itself, so it tells an emulated one from the kernel's.
    seen = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    cache, key = Cache("cpu"), key_of(llvmlite.__version__, sys.platform, str(seen), _first_core())
    if stored := cache.get(key):
        return stored.decode().split("\n")
    import llvmlite.binding as llvm

    with no_fork:
        names = [
            llvm.get_process_triple(),
            llvm.get_host_cpu_name(),
            _features(llvm),
        ]
    if _first_core():
        cache.put(key, "\n".join(names).encode())
    return names


def _features(llvm: Any) -> str:
    try:
        return str(llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot list those of every Arm host.
        return "+neon"


def _first_core() -> str:
    """Return Linux's description of a core, less what changes from moment to moment."""
    try:
        with open("/proc/cpuinfo") as info:
            lines = takewhile(str.strip, info)
            return "".join(x for x in lines if not x.lower().startswith(("cpu mhz", "bogomips")))
    except OSError:
        return ""


def arm_features() -> list[str]:
    """Return the matmul extensions of an Arm host, which LLVM may leave out of its list."""
    if sys.platform == "darwin":  # Every Apple silicon has these.
        return ["neon", "dotprod"]
    try:
        listed = Path("/proc/cpuinfo").read_text().split()
    except OSError:
        return []
    return [name for flag, name in _ARM_FEATURES.items() if flag in listed]


def request_amx() -> bool:
    """Ask for the use of AMX's registers, for the whole process. Only Linux must be asked."""
    if sys.platform == "linux":
        arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
        return bool(ctypes.CDLL(None).syscall(*arguments) == 0)
    return sys.platform == "win32"
