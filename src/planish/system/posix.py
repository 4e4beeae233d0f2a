"""Linux and macOS: executable memory, native threads, the C library, locks and processes."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import fcntl
import mmap
import os
import platform
import re
import resource
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from ctypes import c_int, c_long, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import IO, Any

from planish.errors import DeviceError

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_long
_libc.mmap.restype = c_void_p
_libc.mprotect.argtypes = c_void_p, c_size_t, c_int
_libc.munmap.argtypes = c_void_p, c_size_t

_IS_MACOS = sys.platform == "darwin"
_MAP_FAILED = c_void_p(-1).value
_EXECUTABLE = mmap.PROT_READ | mmap.PROT_EXEC
_ENVIRONMENT_BYTES = 64
"""More than any system's fenv_t."""

CUDA_DRIVER, CUBLAS_LT = "libcuda.so.1", "libcublasLt.so.{}"
PROGRAM_SUFFIX = ""
LIBRARY_SUFFIX = None if _IS_MACOS else ".so"
"""Of a shared library, if planish can link one."""
DETACHED: dict[str, Any] = {"process_group": 0}
"""Arguments of Popen that keep Ctrl-C from a child."""


@cache
def address_of_function(name: str) -> int:
    return ctypes.cast(_function(name), c_void_p).value or 0


def _function(name: str) -> Any:
    # A statically linked or embedded Python need not have loaded the maths library.
    return getattr(_libc, name, None) or getattr(ctypes.CDLL("libm.so.6"), name)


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
        raise MemoryError(f"cannot allocate generated code: {error.strerror}") from None


def unmap_code(address: int, size: int) -> None:
    _libc.munmap(address, size)


def allocate(size: int) -> int:
    """Return the address of zeroed pages."""
    try:
        return _mmap(size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1)
    except OSError:
        raise MemoryError(f"cannot allocate {size} bytes") from None


def start_thread(function: int, argument: int, semaphore: int) -> bool:
    """Make a semaphore at this address, and start a native thread. Tell whether that worked."""
    if _IS_MACOS:  # It has no unnamed POSIX semaphores.
        create = ctypes.CFUNCTYPE(c_void_p, c_long)(("dispatch_semaphore_create", _libc))
        c_void_p.from_address(semaphore).value = create(0)
    else:
        _libc.sem_init(c_void_p(semaphore), 0, 0)
    start = c_void_p(function), c_void_p(argument)
    return not _libc.pthread_create(ctypes.byref(c_void_p()), None, *start)


def clock_units() -> tuple[float, float]:
    """Return the seconds in each of the two words that generated code reads from the clock."""
    return 1, 1e-9


@contextlib.contextmanager
def default_environment() -> Iterator[None]:
    """Give this thread the default floating-point environment for a while."""
    saved = ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
    default = ctypes.byref(c_int.in_dll(_libc, "_FE_DFL_ENV")) if _IS_MACOS else c_void_p(-1)
    _function("fegetenv")(saved)
    _function("fesetenv")(default)
    try:
        yield
    finally:
        _function("fesetenv")(saved)


@contextlib.contextmanager
def locked(file: IO[Any]) -> Iterator[None]:
    """Wait until no other process has this file locked."""
    fcntl.flock(file, fcntl.LOCK_EX)
    try:
        yield
    finally:  # Closing is not enough, for a child that was forked meanwhile has the file too.
        fcntl.flock(file, fcntl.LOCK_UN)


def map_doomed(file: IO[bytes]) -> mmap.mmap:
    """Return the content of a file that is about to be deleted."""
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def library_file(content: bytes) -> Path:
    """Return the path of a shared library, which lasts as long as this process."""
    folder = tempfile.mkdtemp(prefix="planish-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    (path := Path(folder, "libplanish.so")).write_bytes(content)
    return path


def crash_of(status: int) -> str | None:
    """Say what a process died of, if its exit status shows a fault of its own."""
    faults = signal.SIGABRT, signal.SIGSEGV, signal.SIGILL, signal.SIGBUS, signal.SIGFPE
    return signal.strsignal(-status) if -status in faults else None


def physical_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def peak_memory() -> int:
    """Of this process. On Linux `getrusage` would count what its parent held when it began."""
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(peak[1]) << 10 if peak else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def quiet_crashes() -> None:
    """Have a crash of this process leave no core file."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _map_memory(code: bytes) -> int:
    address = allocate(len(code))
    ctypes.memmove(address, code, len(code))
    if _libc.mprotect(address, len(code), _EXECUTABLE):
        error = _last_error()
        unmap_code(address, len(code))
        raise error
    # Arm's instruction cache does not see stores.
    if _IS_MACOS:
        _libc.sys_icache_invalidate(c_void_p(address), c_size_t(len(code)))
    elif platform.machine() == "aarch64":
        flush = ctypes.CDLL("libgcc_s.so.1")["__clear_cache"]
        flush(c_void_p(address), c_void_p(address + len(code)))
    return address


def _map_file(code: bytes) -> int:
    """Under W^X, memory cannot become executable, but a file may be mapped so from the start."""
    if _IS_MACOS:
        raise PermissionError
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
