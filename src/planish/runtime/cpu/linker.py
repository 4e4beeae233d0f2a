"""Links object code into this process, where it stays: a pool thread may be running it."""

from __future__ import annotations

import itertools
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from planish.executable.cpu import abi
from planish.system.forks import no_fork

_addresses: dict[bytes, int] = {}
_numbers = itertools.count()


@cache
def _jit() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)


def link(code: bytes) -> int:
    """Return the address of the object's function."""
    if code not in _addresses:
        with no_fork:
            _addresses[code] = _addresses.get(code) or _link(code)
    return _addresses[code]


def _link(code: bytes) -> int:
    library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    linked = library.export_symbol(abi.KERNEL_NAME).link(_jit(), f"kernel{next(_numbers)}")
    linked.detach()
    return int(linked[abi.KERNEL_NAME])
