"""Tells in a few microseconds that PyTorch's records of some tensors are as they were.

Asking for the address, layout and version of 200 weights takes longer than launching a model.
Comparing the bytes of PyTorch's own structures takes a tenth of that. Where their fields lie is
found by trial, and if that fails there are no snapshots, and callers must ask.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from planish.ir.dtypes import Array

_WORD = 8
_MOST_WORDS = 32
"""None of the structures is longer."""
_MOST_INLINE_AXES = 5
"""More sizes than these lie outside a TensorImpl."""


class _Fields(NamedTuple):
    """Offsets in bytes."""

    impl: int
    """In the Python object, of the pointer to its TensorImpl."""
    storage: int
    counter: int
    end: int
    """In the TensorImpl. From `storage` to `end` are its sizes, strides, offset, type and flags."""
    data: int
    """In the StorageImpl."""
    version: int
    """In the version counter."""


def snapshot(tensors: tuple[Any, ...], *, versions: bool) -> Callable[[tuple[Any, ...]], bool]:
    """Return a test for the same objects, addresses, layouts and maybe versions.

    It keeps nothing alive. It may fail for no reason that matters, but never passes wrongly.
    """
    fields = _fields()
    if fields is None or any(x.ndim > _MOST_INLINE_AXES for x in tensors):
        return lambda _: False
    objects, items = np.array([*map(id, tensors)], np.int64), _items_of(tensors)
    impls = _pointers_at(objects + fields.impl)
    places = [
        (objects + fields.impl, _WORD),
        (impls + fields.storage, fields.end - fields.storage),
        (_pointers_at(impls + fields.storage) + fields.data, _WORD),
    ]
    if versions:
        counters = _pointers_at(impls + fields.counter)
        places.append((counters[counters != 0] + fields.version, 4))  # Inference tensors have none.
    levels = [(_records(size), _numbers(at)) for at, size in places]
    saved = [(records, at, records[at].tobytes()) for records, at in levels]

    def matches(given: tuple[Any, ...]) -> bool:
        """Each level shows that what the next one reads is still there."""
        if _items_of(given) != items:
            return False
        for records, at, content in saved:  # noqa: SIM110 - a generator would add a microsecond
            if records[at].tobytes() != content:
                return False
        return True

    return matches


def _items_of(objects: tuple[Any, ...]) -> bytes:
    return ctypes.string_at(id(objects) + tuple.__basicsize__, len(objects) * _WORD)


@cache
def _records(size: int) -> Array:
    """Return all of memory, as a record of so many bytes at each word but the first."""
    count = 1 << 53
    memory: Any = (ctypes.c_char * (count * _WORD + size)).from_address(_WORD)
    return np.ndarray([count], f"V{size}", memory, strides=[_WORD]).view(_Unprintable)


class _Unprintable(np.ndarray[Any, Any]):
    """A debugger must not read it."""

    __repr__ = __str__ = object.__repr__


def _numbers(addresses: Array) -> Array:
    numbers: Array = addresses // _WORD - 1
    return numbers


def _pointers_at(addresses: Array) -> Array:
    pointers: Array = np.frombuffer(_records(_WORD)[_numbers(addresses)].tobytes(), np.int64)
    return pointers


@cache
def _fields() -> _Fields | None:
    try:
        with torch.inference_mode(False):
            return _fields_of(torch.frombuffer(bytearray(1 << 10), dtype=torch.uint8))
    except (StopIteration, AttributeError):
        return None


def _fields_of(memory: Any) -> _Fields:
    x = memory.as_strided((3, 5), (71, 13), 101)
    for _ in range(37):
        x.zero_()
    impl, storage = x._cdata, x.untyped_storage()._cdata
    first = _offset_of(storage, impl)
    last = _offset_of(torch._C._dispatch_keys(x).raw_repr(), impl)
    between: Sequence[int] = range(first, last, _WORD)
    for number in (*x.shape, *x.stride(), x.storage_offset()):
        _offset_of(number, impl, between)
    # Of two aliases, only one shares the version counter.
    sharing, apart = x.detach(), x.data
    counter = next(
        at
        for at in between
        if _word(impl + at) == _word(sharing._cdata + at) != _word(apart._cdata + at)
    )
    version = _offset_of(x._version, _word(impl + counter), read=_half_word)
    data = _offset_of(memory.data_ptr(), storage)
    return _Fields(_offset_of(impl, id(x)), first, counter, last + _WORD, data, version)


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _half_word(address: int) -> int:
    return ctypes.c_uint32.from_address(address).value


def _offset_of(
    value: int,
    start: int,
    among: Sequence[int] = range(0, _MOST_WORDS * _WORD, _WORD),
    read: Callable[[int], int] = _word,
) -> int:
    return next(at for at in among if read(start + at) == value)
