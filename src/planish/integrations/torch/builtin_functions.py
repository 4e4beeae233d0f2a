"""Makes built-in Python functions of generated code, for a call through ctypes is slow."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

from planish.backends.cpu.codegen.llvm import PTR, Reg
from planish.backends.cpu.codegen.objects import compile_function
from planish.executable.cpu.abi import KERNEL_NAME
from planish.executable.cpu.target import host_target
from planish.export.linux.calls import LinuxModule
from planish.export.module import Function
from planish.runtime.cpu.loader import load

TYPE, LENGTH = 1, 2
"""Words of a Python object."""
FIRST_ITEM = tuple.__basicsize__ // 8
_FIRST_BYTE = bytes.__basicsize__ - 1
_ONE_ARGUMENT = 8
"""Python's METH_O."""


class _Method(ctypes.Structure):
    """Python's PyMethodDef."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class NativeCode:
    """`define` writes a function of a table of words and of one Python object."""

    def __init__(self, name: bytes, define: Callable[[Function, Reg, Reg], None]) -> None:
        module = LinuxModule()  # It calls nothing of the system's, so it suits them all.
        with module.define(KERNEL_NAME, PTR, PTR, PTR, is_public=True) as function:
            table, argument = function.arguments
            define(function, function.block.offset(table, _FIRST_BYTE), argument)
        image, offset = compile_function(str(module), host_target())
        self._code = load(image)
        self._method = _Method(name, self._code.address + offset, _ONE_ARGUMENT, None)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # Its functions may outlive its module.

    def with_table(self, words: Sequence[int]) -> Callable[[Any], Any]:
        prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, *[ctypes.py_object] * 2)
        new = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
        table = struct.pack(f"{len(words)}q", *words)
        function: Callable[[Any], Any] = new(ctypes.addressof(self._method), table, "")
        return function


def python_function(name: str) -> int:
    """Return the address of a function of Python's C API."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
