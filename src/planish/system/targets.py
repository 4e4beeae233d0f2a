"""What generated code must know of the operating system that it is for."""

from __future__ import annotations

from typing import NamedTuple


class SystemCall(NamedTuple):
    """A function of the system, and its constant arguments around the one that varies."""

    name: str
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()


class System(NamedTuple):
    object_triple: str
    """Kernels are always ELF, which planish links itself, in the system's calling convention."""
    features: str
    has_handles: bool
    """Whether a semaphore's word holds a handle, and not the semaphore itself."""
    wait: SystemCall
    post: SystemCall
    yield_thread: str
    read_clock: SystemCall


_RAW_CLOCK = SystemCall("clock_gettime", before=(4,))
"""CLOCK_MONOTONIC_RAW has this number on both Linux and macOS."""

LINUX = System(
    "", "", False, SystemCall("sem_wait"), SystemCall("sem_post"), "sched_yield", _RAW_CLOCK
)
MACOS = System(
    # With no system named, LLVM calls no function that only glibc has, such as sincos.
    "{}-unknown-none-elf",
    ",+reserve-x18",
    True,
    SystemCall("dispatch_semaphore_wait", after=(-1,)),
    SystemCall("dispatch_semaphore_signal"),
    "sched_yield",
    _RAW_CLOCK,
)
WINDOWS = System(
    "{}-pc-windows-elf",
    "",
    True,
    SystemCall("WaitForSingleObject", after=(-1,)),
    SystemCall("ReleaseSemaphore", after=(1, 0)),
    "SwitchToThread",
    SystemCall("QueryPerformanceCounter"),
)


AS_COFF = "-coff"
"""Ends the triple of code that goes to Windows' own linker."""


def system_of(triple: str) -> System:
    return WINDOWS if "windows" in triple else MACOS if "apple" in triple else LINUX


def llvm_target(triple: str, features: str) -> tuple[str, str]:
    """Return the triple and the features that LLVM is given."""
    if triple.endswith(AS_COFF):
        return triple, features
    system, architecture = system_of(triple), triple.partition("-")[0]
    more = system.features if architecture == "aarch64" else ""
    return system.object_triple.format(architecture) or triple, features + more
