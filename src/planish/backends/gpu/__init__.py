"""The GPU back end (private): Triton kernels, replayed as CUDA graphs."""

from __future__ import annotations

from planish.backends.device import Device
from planish.errors import DeviceError


def open_gpu(number: int | None) -> Device:
    raise DeviceError("this version has no GPU back end")
