"""Runs compiled segments on a GPU: loads, autotunes, launches and captures their kernels."""

from __future__ import annotations

import os
import shutil
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING

from planish.errors import DeviceError
from planish.extras import needing

if TYPE_CHECKING:
    from planish.runtime.gpu.device import GpuDevice


def open_gpu(number: int | None) -> GpuDevice:
    """With TRITON_INTERPRET=1, the device is Triton's interpreter."""
    with needing("gpu", "device 'cuda'", DeviceError):
        import torch
        import triton
    from planish.runtime.gpu.device import GpuDevice
    from planish.runtime.gpu.hardware import Hardware, card

    if triton.knobs.runtime.interpret:
        return GpuDevice(Hardware())
    if not torch.cuda.is_available():
        has_support = torch.version.cuda or torch.version.hip
        reason = "finds none" if has_support else "was built without CUDA or ROCm"
        raise DeviceError(f"device 'cuda' needs a GPU, but PyTorch {torch.__version__} {reason}")
    if number is not None and number >= torch.cuda.device_count():
        last = torch.cuda.device_count() - 1
        raise DeviceError(f"there is no GPU 'cuda:{number}'; the last is 'cuda:{last}'")
    _require_c_compiler()
    return GpuDevice(card(torch.cuda.current_device() if number is None else number))


def _require_c_compiler() -> None:
    """Triton builds a small Python extension to launch kernels."""
    names = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if not any(map(shutil.which, names)):
        raise DeviceError(f"device 'cuda' needs a C compiler, but found no {' or '.join(names)}")
    folders = (sysconfig.get_path("include"), sysconfig.get_path("include", "posix_prefix"))
    if not any(Path(folder, "Python.h").exists() for folder in folders):
        raise DeviceError(f"device 'cuda' needs Python's headers (python3-dev) in {folders[0]}")
