"""Chooses the operating system of a library, and the classes that write for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from planish.errors import InputError
from planish.executable.cpu.target import Target, host_target, named_target
from planish.export.linux.calls import LinuxModule
from planish.export.linux.linking import LinuxLibrary
from planish.export.module import HostModule
from planish.export.toolchain import Library
from planish.export.windows.calls import WindowsModule
from planish.export.windows.linking import WindowsLibrary
from planish.system.targets import LINUX, WINDOWS

_SYSTEMS = {"so": "linux", "a": "linux", "dll": "windows"}
_CLASSES = {LINUX: (LinuxModule, LinuxLibrary), WINDOWS: (WindowsModule, WindowsLibrary)}


def targets_for(kind: str, names: Sequence[str]) -> list[Target]:
    """Return the named instruction sets, or this machine's, on the system that has such files."""
    if (system := _SYSTEMS.get(kind)) is None:
        raise InputError(
            "a C library is libNAME.so or libNAME.a for Linux, or NAME.dll for Windows"
        )
    for name in names:
        if any(other in name for other in _SYSTEMS.values() if other != system):
            raise InputError(f"a .{kind} is for {system.title()}, so its target cannot be {name}")
    if system == "linux" and not names and host_target().system is not LINUX:
        raise InputError(f"a .{kind} is for Linux; if that is meant, give a --target")
    targets = [*map(named_target, names or ["native"])]
    architecture, *others = {target.triple.partition("-")[0] for target in targets}
    if others:
        raise InputError("the targets of one library must be of one architecture")
    if system == "windows" and architecture != "x86_64":
        raise InputError("a DLL can only be for x86-64; give a --target such as x86-64-v3")
    triple = named_target(f"{architecture}-{system}").triple
    return [*dict.fromkeys(x if system in x.triple else replace(x, triple=triple) for x in targets)]


def new_module(target: Target) -> HostModule:
    return _CLASSES[target.system][0]()


def new_library(tools: Path, folder: Path, target: Target, prefix: str) -> Library:
    return _CLASSES[target.system][1](tools, folder, named_target(target.triple), prefix)
