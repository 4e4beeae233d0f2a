"""Hashes the layouts, addresses and versions of a call's tensors, in native code.

Asking PyTorch for those of 200 weights takes longer than launching a model. This reads PyTorch's
own structures, in a twentieth of the time.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch

from planish.backends.cpu.codegen.llvm import I64, PTR, Block, Reg, Variable
from planish.export.module import Function, at, is_null, is_set, word
from planish.integrations.torch.builtin_functions import (
    FIRST_ITEM,
    LENGTH,
    TYPE,
    NativeCode,
    python_function,
)
from planish.integrations.torch.fields import INLINE_AXES, TYPE_MASK, Fields, fields

Fingerprint = Callable[[tuple[Any, ...]], int]
"""It is 0 if it cannot be taken, as of a tensor subclass."""

_SALTS = 0x2D358DCCAA6C78A5, 0x4B33A62ED433D4A3
"""wyhash's."""


class Watch(enum.Enum):
    """What counts beside a tensor's type, device, shape and strides: two masks."""

    alignment = 15, 0
    address = -1, 0
    version = -1, (1 << 32) - 1
    """And the address."""


class _Table(enum.IntEnum):
    """The words of a function's own data. Then each tensor has its place, and its masks."""

    make_integer = 0
    tensor_type = 1
    parameter_type = 2
    count = 3
    entries = 4


def fingerprint_of(watched: Mapping[int, Watch]) -> Fingerprint:
    """Return a function of a tuple, which has tensors at these places."""
    if (code := _code()) is None:
        return lambda _: 0
    make_integer = python_function("PyLong_FromLongLong")
    head = make_integer, id(torch.Tensor), id(torch.nn.Parameter), len(watched)
    entries = (x for place, watch in watched.items() for x in (place, *watch.value))
    return code.with_table([*head, *entries])


@cache
def _code() -> NativeCode | None:
    found = fields()
    return NativeCode(b"fingerprint", partial(_define, found)) if found else None


def _define(found: Fields, f: Function, table: Reg, items: Reg) -> None:
    top, total = f.block, f.block.variable(word(1))

    def leave(b: Block, result: Reg) -> None:
        f.leave(b, b.call(b.word(table, _Table.make_integer, PTR), PTR, result))

    def give_up_if(outer: Block, condition: Reg) -> None:
        with outer.when(condition, is_rare=True) as b:
            leave(b, word(0))

    with top.loop(0, top.word(table, _Table.count)) as (b, number):
        entry = at(b, table, b.add(b.mul(number, 3), _Table.entries))
        place, address_mask, version_mask = (b.word(entry, n) for n in range(3))
        give_up_if(b, b.compare("sge", place, b.word(items, LENGTH)))
        tensor = b.word(items, b.add(place, FIRST_ITEM), PTR)
        kinds = (b.word(table, x) for x in (_Table.tensor_type, _Table.parameter_type))
        give_up_if(b, b.binary("and", *(b.compare("ne", b.word(tensor, TYPE), x) for x in kinds)))
        impl = b.word(tensor, found.impl, PTR)
        give_up_if(b, is_null(b, storage := b.word(impl, found.storage, PTR)))
        # Each tensor has a hash of its own, so that the processor can work on several at once.
        own = b.variable(word(0))
        where = b.word(storage, found.data), b.word(impl, found.offset)
        _mix(b, own, *(b.binary("and", x, address_mask) for x in where))
        _mix_layout(b, own, impl, found)
        with b.when(is_set(b, counter := b.word(impl, found.counter, PTR))) as c:
            _mix(c, own, c.binary("and", c.word(counter, found.version), version_mask), word(0))
        _mix(b, total, word(0), own.get(b))
    leave(top, total.get(top))


def _mix_layout(b: Block, state: Variable, impl: Reg, found: Fields) -> None:
    _mix(b, state, b.binary("and", b.word(impl, found.type), TYPE_MASK), b.word(impl, found.keys))
    rank = b.word(impl, found.rank)
    is_apart = b.compare("sgt", rank, INLINE_AXES)
    sizes = b.select(is_apart, b.word(impl, found.sizes, PTR), at(b, impl, found.sizes))
    strides = at(b, sizes, b.select(is_apart, rank, INLINE_AXES))
    with b.loop(0, rank) as (c, axis):
        _mix(c, state, c.word(sizes, axis), c.word(strides, axis))


def _mix(b: Block, state: Variable, first: Reg, second: Reg) -> None:
    """Take two words in, as wyhash does: by folding their 128-bit product."""
    pairs = zip((b.binary("xor", first, state.get(b)), second), _SALTS, strict=True)
    product = b.mul(*(b.convert("zext", b.binary("xor", *pair), "i128") for pair in pairs))
    halves = (b.convert("trunc", x, I64.element) for x in (product, b.binary("lshr", product, 64)))
    state.set(b, b.binary("xor", *halves))
