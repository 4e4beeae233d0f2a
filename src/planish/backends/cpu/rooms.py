"""Where the caches of a call lie: copied to new arrays, or changed in place if they are donated.

A cache that grows lives in a mapping with room for more rows, and the caller gets a view of the
rows in use. Only the latest view of a mapping may grow, or it would overwrite a later result.
"""

from __future__ import annotations

import math
import mmap
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from planish.backends.cpu.plan import Caches
from planish.backends.donation import Donated
from planish.ir import dims
from planish.ir.dims import Symbol
from planish.ir.dtypes import Array

_LEAST_ROOM = 256
_GROWTH = 2


class _Mapping(mmap.mmap):
    """Its pages take no memory until they are written."""

    axis: int
    room: int
    latest: weakref.ref[Array]


def when_copied(groups: Sequence[Caches], sizes: Mapping[Symbol, int]) -> dict[Symbol, int]:
    """Return the sizes with those of the caches added: no room to spare, and all rows to fill."""
    found = dict(sizes)
    for group in groups:
        before, after = (dims.evaluate(x.shape[group.axis], sizes) for x in group.pairs[0])
        found |= {group.past_room: before, group.present_room: after, group.filled: after}
    return found


def in_place(group: Caches, pasts: Sequence[Any], sizes: dict[Symbol, int]) -> list[Array]:
    """Return presents that already hold their pasts, and change the caches' sizes to suit."""
    axis, form = group.axis, group.pairs[0][1]
    shape, dtype = [dims.evaluate(size, sizes) for size in form.shape], form.dtype.numpy
    before, after = sizes[group.past_room], shape[axis]
    rooms = [_claim(x.array, axis) if isinstance(x, Donated) else -1 for x in pasts]
    room = max(rooms)
    if room < after:
        room = after if after == before else max(_LEAST_ROOM, _GROWTH * after)
    sizes |= {group.past_room: room, group.present_room: room, group.filled: after - before}
    whole = [*shape[:axis], room, *shape[axis + 1 :]]
    strides = [math.prod(whole[n + 1 :]) * dtype.itemsize for n in range(len(whole))]
    presents = []
    for given, held in zip(pasts, rooms, strict=True):
        past = given.array if isinstance(given, Donated) else given
        if held == room and not isinstance(past.base, _Mapping):
            presents.append(past)
            continue
        home: Any = past.base if held == room else _mapping(whole[0] * strides[0], axis, room)
        present = np.ndarray(shape, dtype, home, 0, strides)
        if held != room:
            present[(slice(None),) * axis + (slice(before),)] = past
        home.latest = weakref.ref(present)
        presents.append(present)
    return presents


def _claim(x: Array, axis: int) -> int:
    """Return how many rows an array has room for, or -1 if it must be left as it is."""
    flags = x.flags
    if not flags.writeable:
        return -1
    if isinstance(x.base, _Mapping):
        # One step takes it away, so two threads cannot both have it.
        latest = vars(x.base).pop("latest", None)
        return x.base.room if latest is not None and latest() is x and x.base.axis == axis else -1
    return int(x.shape[axis]) if flags.c_contiguous else -1


def _mapping(size: int, axis: int, room: int) -> _Mapping:
    try:
        mapping = _Mapping(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"no room for {size} bytes") from None
    mapping.axis, mapping.room = axis, room
    return mapping
