"""Links a DLL and its import library, with no C runtime but the one that Windows has."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from planish.errors import ModelError
from planish.export import processor
from planish.export.module import HostModule
from planish.export.toolchain import Library
from planish.system.targets import AS_COFF

_MOST_DATA_BYTES = 1900 << 20
"""Windows loads no image of 2 GiB, and the code needs some of that."""
_UNASKED = "__chkstk", "memcpy", "memmove", "memset"
"""LLVM calls these without a declaration."""
_START_UP = """
.section .tls, "dw"
.Ltls_start: .quad 0
.section .tls$ZZZ, "dw"
.Ltls_end: .quad 0
.data
.globl _tls_index, _fltused, _tls_used
_tls_index: .long 0
_fltused: .long 0
.section .rdata, "dr"
.p2align 3
_tls_used: .quad .Ltls_start, .Ltls_end, _tls_index, 0, 0
"""
"""What a C compiler's start-up object would define: above all, the directory of thread locals."""


class WindowsLibrary(Library):
    def link(self, module: HostModule, path: Path) -> None:
        if self._data_bytes > _MOST_DATA_BYTES:
            raise ModelError(
                f"a DLL holds at most {_MOST_DATA_BYTES >> 20} MiB of weights, and this needs "
                f"{self._data_bytes >> 20}; use --quantize, or fewer targets"
            )
        baseline = self._baseline
        self._compile("code.o", module, replace(baseline, triple=baseline.triple + AS_COFF))
        lines = self._text()
        lines += processor.x86_routines(self._prefix, self._label, "ecx", "edx", "r8")
        lines += [_START_UP, *self._label(self.data), ".quad .Ldata"]
        lines += ['.section .weights, "dr"', ".p2align 12", ".Ldata:", '.incbin "data"']
        self._assemble("data.o", [*lines, ".byte 0"])  # The linker drops an empty section.
        imports = self._import_libraries(module)
        options = "-dll", "-noentry", "-nodefaultlib", "-Brepro", "-implib:imports"
        self._run("lld-link", *options, f"-out:{path.name}", "code.o", "data.o", *imports)
        self._deliver(path.name, path)
        self._deliver("imports", path.with_suffix(".lib"))

    def _import_libraries(self, module: HostModule) -> list[str]:
        called = {name for image in self._images for name, _ in image.imports}
        homes: dict[str, list[str]] = {}
        for name in sorted({*called, *module.imports(), *_UNASKED}):
            if not name.startswith(self._prefix):
                homes.setdefault(_home_of(name), []).append(name)
        for home, names in homes.items():
            (self._folder / "imports.def").write_text("\n".join(["EXPORTS", *names, ""]))
            options = "-m", "i386:x86-64", "-d", "imports.def", "-D", f"{home}.dll"
            self._run("dlltool", *options, "-l", f"{home}.lib")
        return [f"{home}.lib" for home in homes]

    def _label(self, name: str) -> list[str]:
        return [f".globl {name}", f"{name}:"]

    def _stub(self, function: str) -> str:
        return f"jmp *__imp_{function}(%rip)"


def _home_of(function: str) -> str:
    return (
        "ntdll" if function == "__chkstk" else "kernel32" if function[0].isupper() else "ucrtbase"
    )
