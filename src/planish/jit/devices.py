"""Opens a device by its name."""

from planish.errors import DeviceError, InputError
from planish.runtime.device import Device


def open_device(name: str, threads: int | None = None) -> Device:
    """Import and start the back end for "cpu", "cuda" or "cuda:N"."""
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise InputError(f"threads must be a positive integer, not {threads!r}")
    kind, colon, number = str(name).partition(":")
    if kind == "cpu" and not colon:
        from planish.backends.cpu.device import CpuDevice

        cpu: Device = CpuDevice(threads)
        return cpu
    if kind == "cuda" and (number.isdecimal() or not colon):
        from planish.backends.gpu import open_gpu

        return open_gpu(int(number) if colon else None)
    raise DeviceError(f"unknown device {name!r}; expected 'cpu', 'cuda' or 'cuda:N'")
