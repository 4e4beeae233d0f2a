"""What the operating system says about the processor's features."""

from __future__ import annotations

import ctypes
import sys
from pathlib import Path

_ARM_FEATURES = {"asimddp": "dotprod", "bf16": "bf16", "i8mm": "i8mm"}
"""Linux's names, and LLVM's."""
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


def arm_features() -> list[str]:
    """Return the matmul extensions of an Arm host, which LLVM may leave out of its list."""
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
