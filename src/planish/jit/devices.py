"""Opens a device by its name, and finds the back end that compiles for it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from planish.errors import DeviceError, InputError
from planish.runtime.device import Device

if TYPE_CHECKING:
    from planish.backends.backend import Backend


def open_device(name: str, threads: int | None = None) -> Device:
    """`name` is "cpu", "cuda" or "cuda:N"."""
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise InputError(f"threads must be a positive integer, not {threads!r}")
    kind, colon, number = str(name).partition(":")
    if kind == "cpu" and not colon:
        from planish.runtime.cpu.device import CpuDevice

        cpu: Device = CpuDevice(threads)
        return cpu
    if kind == "cuda" and (number.isdecimal() or not colon):
        from planish.runtime.gpu import open_gpu

        return open_gpu(int(number) if colon else None)
    raise DeviceError(f"unknown device {name!r}; expected 'cpu', 'cuda' or 'cuda:N'")


def backend_for(device: Any) -> Backend:
    """A back end is imported only now, so that a saved program starts without one."""
    if device.name == "cpu":
        from planish.backends.cpu.backend import CpuBackend

        return CpuBackend(device.target)
    from planish.backends.gpu.backend import GpuBackend

    return GpuBackend(device.target)
