"""Windows: executable memory, native threads, the C library, locks and processes."""

from __future__ import annotations

import contextlib
import ctypes
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from ctypes import c_size_t, c_ulong, c_void_p
from functools import cache
from pathlib import Path
from typing import IO, Any

from planish.errors import DeviceError
from planish.system.cache import key_of
from planish.system.disk import replacing

assert sys.platform == "win32"
import msvcrt  # noqa: E402

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.VirtualAlloc.argtypes = c_void_p, c_size_t, c_ulong, c_ulong
for _function in ("VirtualAlloc", "CreateSemaphoreW", "CreateThread", "GetCurrentProcess"):
    getattr(_kernel32, _function).restype = c_void_p
_ucrt = ctypes.CDLL("ucrtbase")

_COMMIT, _RELEASE = 0x3000, 0x8000
_READ_WRITE, _EXECUTE_READ = 0x04, 0x20
_SIGNAL_EXITS = {3: "abort", 0xC0000005: "access violation", 0xC0000409: "fail-fast"}

CUDA_DRIVER, CUBLAS_LT = "nvcuda.dll", "cublasLt64_{}.dll"
PROGRAM_SUFFIX, LIBRARY_SUFFIX = ".exe", ".dll"
DETACHED: dict[str, Any] = {
    "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
}


@cache
def address_of_function(name: str) -> int:
    for library in (_ucrt, _kernel32, ctypes.WinDLL("ntdll")):
        if function := getattr(library, name, None):
            return ctypes.cast(function, c_void_p).value or 0
    raise DeviceError(f"this system's C library has no {name}")


def map_code(code: bytes) -> int:
    address = allocate(len(code))
    ctypes.memmove(address, code, len(code))
    span = c_void_p(address), c_size_t(len(code))
    if not _kernel32.VirtualProtect(*span, _EXECUTE_READ, ctypes.byref(c_ulong())):
        unmap_code(address, len(code))
        raise DeviceError("this system's security policy forbids running generated code")
    _kernel32.FlushInstructionCache(c_void_p(_kernel32.GetCurrentProcess()), *span)
    return address


def unmap_code(address: int, size: int) -> None:
    _kernel32.VirtualFree(c_void_p(address), c_size_t(0), _RELEASE)


def allocate(size: int) -> int:
    if not (address := _kernel32.VirtualAlloc(None, size, _COMMIT, _READ_WRITE)):
        raise MemoryError(f"cannot allocate {size} bytes")
    return int(address)


def start_thread(function: int, argument: int, semaphore: int) -> bool:
    c_void_p.from_address(semaphore).value = _kernel32.CreateSemaphoreW(None, 0, 1 << 30, None)
    start = c_void_p(function), c_void_p(argument)
    if thread := _kernel32.CreateThread(None, c_size_t(0), *start, 0, None):
        _kernel32.CloseHandle(c_void_p(thread))
    return bool(thread)


def clock_units() -> tuple[float, float]:
    _kernel32.QueryPerformanceFrequency(ctypes.byref(frequency := ctypes.c_int64()))
    return 1 / frequency.value, 0


@contextlib.contextmanager
def default_environment() -> Iterator[None]:
    denormals, saved = 0x03000000, _ucrt._controlfp(0, 0)
    _ucrt._controlfp(0, denormals)
    try:
        yield
    finally:
        _ucrt._controlfp(saved, denormals)


@contextlib.contextmanager
def locked(file: IO[Any]) -> Iterator[None]:
    while True:
        try:
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            break
        except PermissionError:
            time.sleep(0.05)
    try:
        yield
    finally:
        msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)


def map_doomed(file: IO[bytes]) -> bytes:
    """A file that is mapped cannot be deleted, so it is read."""
    return file.read()


def library_file(content: bytes) -> Path:
    """No process can delete a DLL that it has loaded, so they share one in the user's folder."""
    path = Path(tempfile.gettempdir(), f"planish-{key_of(content.hex())}.dll")
    try:
        with replacing(path) as file:
            file.write(content)
    except PermissionError:  # Another process has it loaded.
        if path.read_bytes() != content:
            raise
    return path


def crash_of(status: int) -> str | None:
    return _SIGNAL_EXITS.get(status)


def physical_cores() -> int:
    """Count those of the process's own group that its affinity allows."""
    masks, relations = (c_size_t * 2)(), (c_size_t * 4 * 1024)()
    process = c_void_p(_kernel32.GetCurrentProcess())
    _kernel32.GetProcessAffinityMask(process, masks, ctypes.byref(masks, 8))
    _kernel32.GetLogicalProcessorInformation(
        relations, ctypes.byref(c_ulong(ctypes.sizeof(relations)))
    )
    # Each is a mask, then what shares it: 0 for a core. A process that spans groups has no mask.
    return sum(
        not c_ulong(kind).value and bool(mask & (masks[0] or -1)) for mask, kind, *_ in relations
    )


def physical_memory() -> int:
    status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own size.
    _kernel32.GlobalMemoryStatusEx(status)
    return int(status[1])


def peak_memory() -> int:
    counters = (ctypes.c_uint64 * 9)(72)  # PROCESS_MEMORY_COUNTERS, likewise.
    _kernel32.K32GetProcessMemoryInfo(c_void_p(_kernel32.GetCurrentProcess()), counters, 72)
    return int(counters[1])


def quiet_crashes() -> None:
    _kernel32.SetErrorMode(2)  # SEM_NOGPFAULTERRORBOX
