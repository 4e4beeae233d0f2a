"""Executable memory, and the C library's functions that generated code calls."""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
from ctypes import c_int, c_long, c_size_t, c_void_p
from functools import cache

from planish.errors import DeviceError

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_long
_libc.mmap.restype = c_void_p
_libc.mprotect.argtypes = c_void_p, c_size_t, c_int
_libc.munmap.argtypes = c_void_p, c_size_t

_MAP_FAILED = c_void_p(-1).value
_EXECUTABLE = mmap.PROT_READ | mmap.PROT_EXEC


@cache
def address_of_function(name: str) -> int:
    # A statically linked or embedded Python need not have loaded the maths library.
    function = getattr(_libc, name, None) or getattr(ctypes.CDLL("libm.so.6"), name)
    return ctypes.cast(function, c_void_p).value or 0


def map_code(code: bytes) -> int:
    """Return the address of an executable copy, which is never writable at the same time."""
    try:
        try:
            return _map_memory(code)
        except PermissionError:
            return _map_file(code)
    except PermissionError:
        raise DeviceError("this system's security policy forbids running generated code") from None
    except OSError as error:
        raise MemoryError(f"no room for generated code: {error.strerror}") from None


def unmap_code(address: int, size: int) -> None:
    _libc.munmap(address, size)


def _map_memory(code: bytes) -> int:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    address = _mmap(len(code), mmap.PROT_READ | mmap.PROT_WRITE, flags, -1)
    ctypes.memmove(address, code, len(code))
    if _libc.mprotect(address, len(code), _EXECUTABLE):
        error = _last_error()
        unmap_code(address, len(code))
        raise error
    if platform.machine() == "aarch64":  # Its instruction cache does not see stores.
        flush = ctypes.CDLL("libgcc_s.so.1")["__clear_cache"]
        flush(c_void_p(address), c_void_p(address + len(code)))
    return address


def _map_file(code: bytes) -> int:
    """Under W^X, memory cannot become executable, but a file may be mapped so from the start."""
    with open(os.memfd_create("planish"), "wb") as file:
        file.write(code)
        file.flush()
        return _mmap(len(code), _EXECUTABLE, mmap.MAP_PRIVATE, file.fileno())


def _mmap(size: int, protection: int, flags: int, descriptor: int) -> int:
    address: int = _libc.mmap(None, size, protection, flags, descriptor, 0)
    if address == _MAP_FAILED:
        raise _last_error()
    return address


def _last_error() -> OSError:
    return OSError(number := ctypes.get_errno(), os.strerror(number))
