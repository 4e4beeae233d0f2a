"""Finds a graph's weights in their modules, by checking that no dict on the way has changed.

Each dict has a version (PEP 509). Reading those is quicker than the lookups themselves.
"""

from __future__ import annotations

import ctypes
import enum
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from planish.backends.cpu.codegen.llvm import PTR, VOID, Block, Reg
from planish.export.module import NULL, Function, at, is_null
from planish.integrations.torch.builtin_functions import FIRST_ITEM, NativeCode, python_function

Objects = tuple[Any, ...]

_VERSION = 24
"""Its offset in a dict."""
_MOST_REMEMBERED = 256


class Step(NamedTuple):
    """It finds one more object: `getattr(objects[owner], table)[key]`."""

    owner: int
    table: str
    key: str


class _Table(enum.IntEnum):
    """The words of a function's own data. The checks follow, and then the items of its result."""

    new_tuple = 0
    hold = 1
    none = 2
    checks = 3
    items = 4
    entries = 5


class Lookups:
    """The objects are a call's `count` arguments, and then what each step finds."""

    def __init__(self, count: int, steps: Sequence[Step], wanted: Sequence[int]) -> None:
        self._count, self._steps, self._wanted = count, steps, wanted
        self._first_module = min(step.owner for step in steps)
        self._remembered: dict[tuple[int, ...], Callable[[Objects], Objects | None]] = {}
        self._misses: dict[tuple[int, ...], int] = {}

    def find(self, given: Objects) -> Objects:
        key = (*map(id, given[self._first_module :]),)
        if (recall := self._remembered.get(key)) and (found := recall(given)):
            self._misses[key] = 0
            return found
        objects = [*given]
        for owner, table, name in self._steps:
            objects.append(getattr(objects[owner], table)[name])
        if len(self._misses) >= _MOST_REMEMBERED:
            self._remembered, self._misses = {}, {}
        # Remembering is slow, and no use for a model that sets an attribute on every call.
        misses = self._misses[key] = self._misses.get(key, 0) + 1
        if misses.bit_count() == 1 and (recall := self._remember(objects)):
            self._remembered[key] = recall
        return (*map(objects.__getitem__, self._wanted),)

    def _remember(self, objects: Sequence[Any]) -> Callable[[Objects], Objects | None] | None:
        """It holds no references: a dict that has not changed keeps its values alive."""
        checks: dict[int, int] = {}
        for number, (owner, name, key) in enumerate(self._steps, self._count):
            module = objects[owner]
            for address, value in _watched(module, name):
                checks.setdefault(address, value)
            table = vars(module).get(name)
            if type(table) not in (dict, OrderedDict) or table[key] is not objects[number]:
                return None
        items = [~n if n < self._count else id(objects[n]) for n in self._wanted]
        functions = map(python_function, ("PyTuple_New", "Py_IncRef"))
        head = *functions, id(None), len(checks), len(items)
        return _code().with_table([*head, *(x for pair in checks.items() for x in pair), *items])


@cache
def _get_dict_pointer() -> Callable[[Any], int]:
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)
    return signature(("_PyObject_GetDictPtr", ctypes.pythonapi))


def _watched(module: Any, name: str) -> Iterator[tuple[int, int]]:
    """Yield addresses and their words. Each may be read only while those before it hold."""
    yield _get_dict_pointer()(module), id(vars(module))
    yield _version_of(vars(module))
    yield _version_of(vars(module).get(name, {}))


def _version_of(table: Any) -> tuple[int, int]:
    return id(table) + _VERSION, ctypes.c_int64.from_address(id(table) + _VERSION).value


@cache
def are_dicts_versioned() -> bool:
    """Python 3.13 leaves the version as it is when an attribute is set, and 3.14 has none."""
    module = torch.nn.Module()
    attributes, parameters = vars(module), module._parameters
    before = _version_of(attributes), _version_of(parameters)
    module._parameters, parameters["weight"] = {}, None
    return before[0] != _version_of(attributes) and before[1] != _version_of(parameters)


@cache
def _code() -> NativeCode:
    return NativeCode(b"recall", _define)


def _define(f: Function, table: Reg, given: Reg) -> None:
    top, hold = f.block, f.block.word(table, _Table.hold, PTR)
    checks, count = top.word(table, _Table.checks), top.word(table, _Table.items)

    def held(b: Block, x: Reg) -> Reg:
        b.call(hold, VOID, x)
        return x

    with top.loop(0, checks) as (b, number):
        pair = at(b, table, b.add(b.mul(number, 2), _Table.entries))
        has_changed = b.compare("ne", b.word(b.word(pair, 0, PTR), 0), b.word(pair, 1))
        with b.when(has_changed, is_rare=True) as c:
            f.leave(c, held(c, c.word(table, _Table.none, PTR)))
    result = top.call(top.word(table, _Table.new_tuple, PTR), PTR, count)
    with top.when(is_null(top, result), is_rare=True) as b:
        f.leave(b, NULL)
    items = at(top, table, top.add(top.mul(checks, 2), _Table.entries))
    with top.loop(0, count) as (b, number):
        item = b.word(items, number)
        argument = at(b, given, b.sub(FIRST_ITEM - 1, item))
        source = b.select(b.compare("slt", item, 0), argument, at(b, items, number))
        b.store(held(b, b.word(source, 0, PTR)), at(b, result, b.add(number, FIRST_ITEM)))
    f.leave(top, result)
