"""Finds by trial where PyTorch keeps a tensor's address, layout and version in memory."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any, NamedTuple

import torch

INLINE_AXES = 5
"""A TensorImpl has room for so many sizes and then strides. For more it has a pointer to them."""
TYPE_MASK = (1 << 40) - 1
"""The bits of a word that say the type and the device. The rest are flags."""
_MOST_WORDS = 32
"""None of the structures is longer."""


class Fields(NamedTuple):
    """Each counts words from the start of its structure."""

    impl: int
    """In the Python object, the pointer to its TensorImpl. The next seven are in that."""
    storage: int
    counter: int
    rank: int
    sizes: int
    offset: int
    type: int
    keys: int
    """The dispatch keys, which include lazy negation and conjugation."""
    data: int
    """In the StorageImpl."""
    version: int
    """In the version counter. Only its low half counts."""


@cache
def fields() -> Fields | None:
    """Return None for a release of PyTorch that lays its structures out in another way."""
    try:
        with torch.inference_mode(False):
            memory = torch.frombuffer(bytearray(1 << 10), dtype=torch.uint8)
            found = _found_in(memory)
            return found if _are_borne_out(found, memory) else None
    except (StopIteration, AttributeError):
        return None


def _found_in(memory: Any) -> Fields:
    x = memory.as_strided((19, 5), (23, 13), 101)
    for _ in range(37):
        x.zero_()
    impl, storage = x._cdata, x.untyped_storage()._cdata
    sizes, keys = _place_of(19, impl), _place_of(torch._C._dispatch_keys(x).raw_repr(), impl)
    # Of two aliases, only one shares the version counter.
    sharing, apart = x.detach(), x.data
    counter = next(
        at
        for at in range(2, sizes)
        if _word(impl, at) == _word(sharing._cdata, at) != _word(apart._cdata, at)
    )
    return Fields(
        impl=_place_of(impl, id(x)),
        storage=_place_of(storage, impl),
        counter=counter,
        rank=sizes - 1,
        sizes=sizes,
        offset=_place_of(101, impl),
        type=keys - 1,
        keys=keys,
        data=_place_of(memory.data_ptr(), storage),
        version=_place_of(x._version, _word(impl, counter), mask=(1 << 32) - 1),
    )


def _are_borne_out(found: Fields, memory: Any) -> bool:
    def layout_of(x: Any) -> tuple[int, ...]:
        rank, start = _word(x._cdata, found.rank), x._cdata + 8 * found.sizes
        start, room = (_word(start, 0), rank) if rank > INLINE_AXES else (start, INLINE_AXES)
        return (*(_word(start, first + n) for first in (0, room) for n in range(rank)),)

    views = (memory.view([2] * (rank - 1) + [-1]) for rank in range(1, INLINE_AXES + 3))
    others = memory.view(torch.int8), memory.to("meta")
    types = [_word(x._cdata, found.type) & TYPE_MASK for x in (memory, memory[::2], *others)]
    are_types_told = types[0] == types[1] and len({*types}) == 3
    return are_types_told and all(layout_of(x) == (*x.shape, *x.stride()) for x in views)


def _word(address: int, number: int) -> int:
    return ctypes.c_uint64.from_address(address + 8 * number).value


def _place_of(value: int, address: int, mask: int = -1) -> int:
    return next(at for at in range(_MOST_WORDS) if _word(address, at) & mask == value)
