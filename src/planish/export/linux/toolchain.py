"""Assembles and links ELF libraries, with the assembler and the linker that come with ziglang."""

from __future__ import annotations

import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from planish.backends.cpu.codegen.objects import compile_all
from planish.errors import InputError, PlanishError
from planish.executable.cpu.code import Image
from planish.executable.cpu.target import Target, named_target
from planish.export.linux.processor import X86_ROUTINES, is_x86
from planish.extras import needing
from planish.ir.dtypes import Array
from planish.system.disk import replacing

_NEEDED = "libm.so.6", "libpthread.so.0", "libc.so.6"
_STUB_BYTES = 8
_ALIGNMENT = 64


def find_tools(user: str) -> Path:
    with needing("native", user):
        import ziglang
    return Path(ziglang.__file__).with_name("zig.exe" if sys.platform == "win32" else "zig")


def check_request(path: Path, targets: Sequence[Target]) -> None:
    if path.suffix not in (".so", ".a") or not all("linux" in x.triple for x in targets):
        raise InputError(
            "a C library can only be for Linux: name it libNAME.so or libNAME.a, and on another "
            "system give a --target such as x86_64-linux-gnu"
        )
    if len({*map(baseline, targets)}) > 1:
        raise InputError("the targets of one library must be of one architecture")


def baseline(target: Target) -> Target:
    """Return what every processor of the target's architecture runs."""
    return named_target(target.triple)


class Library:
    """Collects code and data in a scratch folder. Its hidden symbols start with `prefix`."""

    def __init__(self, tools: Path, folder: Path, target: Target, prefix: str) -> None:
        self._tools, self._folder, self._target, self._prefix = tools, folder, target, prefix
        self._lines = [".text", X86_ROUTINES.format(prefix) * is_x86(target)]
        self._images: dict[Image, str] = {}
        self._data_bytes = 0
        (folder / "data").touch()
        self.data = f"{prefix}_data"
        """The symbol of a word that holds the data's address, which may be far from the code."""

    def add_data(self, array: Array) -> int:
        """Return its offset. It is read-only, so the loader maps it and processes share it."""
        offset, padding = self._data_bytes, -array.nbytes % _ALIGNMENT
        with open(self._folder / "data", "ab") as file:
            file.write(array.reshape(-1).view("B").data)
            file.write(bytes(padding))
        self._data_bytes += array.nbytes + padding
        return offset

    def add_image(self, image: Image) -> str:
        """Return its symbol. Its stubs become plain jumps, so that no page of code is written."""
        if image not in self._images:
            name = self._images[image] = f"{self._prefix}_image{len(self._images)}"
            (self._folder / name).write_bytes(image.content)
            self._lines += [".p2align 12", *_hidden(name)]
            start = 0
            for function, slot in sorted(image.imports, key=lambda pair: pair[1]):
                jump = f"jmp {function}@PLT" if is_x86(self._target) else f"b {function}"
                before = f'.incbin "{name}", {start}, {slot - _STUB_BYTES - start}'
                self._lines += [before, jump, f".org {name} + {slot}"]
                start = slot
            self._lines.append(f'.incbin "{name}", {start}')
        return self._images[image]

    def link(self, source: str, path: Path) -> None:
        """Write the library, atomically. `source` is LLVM IR."""
        [code] = compile_all([source], baseline(self._target)).values()
        (self._folder / "code.o").write_bytes(code)
        # x86's linkers put large sections where they come between no code and what it refers to.
        far = '.lrodata, "al"' if is_x86(self._target) else '.rodata.weights, "a"'
        lines = [*self._lines, f".section {far}", ".p2align 12", ".Ldata:", '.incbin "data"']
        lines += ['.section .data.rel.ro, "aw"', ".p2align 3", *_hidden(self.data), ".quad .Ldata"]
        self._assemble("data.o", lines)
        if path.suffix == ".a":
            self._run("ar", "rcsD", "--format=gnu", "library", "code.o", "data.o")
        else:
            # Empty stand-ins are enough to name the libraries that the loader is to bring in.
            self._assemble("empty.o", [])
            for name in _NEEDED:
                self._run("ld.lld", "-shared", f"-soname={name}", "empty.o", "-o", name)
            options = "-shared", f"-soname={path.name}", "-z", "now", "-Bsymbolic", "-o", "library"
            self._run("ld.lld", *options, "code.o", "data.o", *_NEEDED)
        with open(self._folder / "library", "rb") as built, replacing(path) as file:
            shutil.copyfileobj(built, file)

    def _assemble(self, output: str, lines: Iterable[str]) -> None:
        no_executable_stack = '.section .note.GNU-stack, "", %progbits'
        (self._folder / "source.s").write_text("\n".join([*lines, no_executable_stack, ""]))
        triple = baseline(self._target).triple
        self._run("clang", f"--target={triple}", "-c", "source.s", "-o", output)

    def _run(self, tool: str, *arguments: str) -> None:
        command = [str(self._tools), tool, *arguments]
        done = subprocess.run(
            command, cwd=self._folder, capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            raise PlanishError(f"{tool} could not build the library: {done.stderr.strip()}")


def _hidden(name: str) -> list[str]:
    return [f".globl {name}", f".hidden {name}", f"{name}:"]
