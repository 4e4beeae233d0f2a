"""Links an ELF library, shared or static."""

from __future__ import annotations

from pathlib import Path

from planish.export import processor
from planish.export.module import HostModule
from planish.export.toolchain import Library

_NEEDED = "libm.so.6", "libpthread.so.0", "libc.so.6"
_NO_EXECUTABLE_STACK = '.section .note.GNU-stack, "", %progbits'


class LinuxLibrary(Library):
    def link(self, module: HostModule, path: Path) -> None:
        self._compile("code.o", module, self._baseline)
        lines, far = self._text(), '.rodata.weights, "a"'
        if processor.is_x86(self._baseline):
            lines += processor.x86_routines(self._prefix, self._label, "edi", "esi", "rdx")
            # x86's linkers put a large section where it parts no code from what that refers to.
            far = '.lrodata, "al"'
        lines += [f".section {far}", ".p2align 12", ".Ldata:", '.incbin "data"']
        lines += ['.section .data.rel.ro, "aw"', ".p2align 3", *self._label(self.data)]
        self._assemble("data.o", [*lines, ".quad .Ldata", _NO_EXECUTABLE_STACK])
        if path.suffix.lower() == ".a":
            self._run("ar", "rcsD", "--format=gnu", "library", "code.o", "data.o")
        else:
            # Empty stand-ins are enough to name the libraries that the loader is to bring in.
            self._assemble("empty.o", [_NO_EXECUTABLE_STACK])
            for name in _NEEDED:
                self._run("ld.lld", "-shared", f"-soname={name}", "empty.o", "-o", name)
            options = "-shared", f"-soname={path.name}", "-z", "now", "-Bsymbolic", "-o", "library"
            self._run("ld.lld", *options, "code.o", "data.o", *_NEEDED)
        self._deliver("library", path)

    def _label(self, name: str) -> list[str]:
        return [f".globl {name}", f".hidden {name}", f"{name}:"]

    def _stub(self, function: str) -> str:
        return f"jmp {function}@PLT" if processor.is_x86(self._baseline) else f"b {function}"
