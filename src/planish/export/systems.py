"""Chooses the operating system of a library, by the library's name."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from planish.errors import InputError
from planish.executable.cpu.target import Target, host_target, named_target
from planish.export.linux.calls import LinuxModule
from planish.export.linux.linking import LinuxLibrary
from planish.export.module import HostModule
from planish.export.processor import is_x86
from planish.export.toolchain import Library
from planish.export.windows.calls import WindowsModule
from planish.export.windows.linking import WindowsLibrary
from planish.system.targets import LINUX, WINDOWS

_KINDS = {LINUX: (LinuxModule, LinuxLibrary), WINDOWS: (WindowsModule, WindowsLibrary)}


def targets_for(path: Path, targets: Sequence[Target]) -> list[Target]:
    """Return the same instruction sets, on the system that has such a library."""
    architectures = {target.triple.partition("-")[0] for target in targets}
    if len(architectures) > 1:
        raise InputError("the targets of one library must be of one architecture")
    if path.suffix == ".dll":
        if not is_x86(targets[0]):
            raise InputError("a DLL can only be for x86-64; give a --target such as x86-64-v3")
        system = "windows"
    elif path.suffix not in (".so", ".a"):
        raise InputError(
            "a C library is libNAME.so or libNAME.a for Linux, or NAME.dll for Windows"
        )
    elif host_target().system is not LINUX and host_target() in targets:
        raise InputError(f"{path.name} would be for Linux; if that is meant, give a --target")
    else:
        system = "linux"
    triple = named_target(f"{architectures.pop()}-{system}").triple
    return [x if system in x.triple else replace(x, triple=triple) for x in targets]


def new_module(target: Target) -> HostModule:
    return _KINDS[target.system][0]()


def new_library(tools: Path, folder: Path, target: Target, prefix: str) -> Library:
    return _KINDS[target.system][1](tools, folder, named_target(target.triple), prefix)
