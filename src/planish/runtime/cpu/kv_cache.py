"""Places a call's KV caches: in new arrays, or where they already are if they were donated.

Caches that grow share a mapping with spare capacity, and the caller gets views of the rows in use.
Only the latest views of a mapping may grow, or they would overwrite a later result.
"""

from __future__ import annotations

import math
import mmap
import operator
import weakref
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from planish.executable.cpu.code import CacheGroup
from planish.ir import dims
from planish.ir.dims import Symbol
from planish.ir.dtypes import Array
from planish.ir.expr import Value
from planish.runtime.cpu.memory import address_of

_FIRST_ROWS, _FIRST_BYTES = 256, 256 << 20
"""The least capacity: so many rows, or fewer if they are large."""
_GROWTH = 2


class _Mapping(mmap.mmap):
    """Its pages take no memory until they are written."""

    axis: int
    capacity: int
    latest: Sequence[weakref.ref[Array]]


def when_copied(groups: Sequence[CacheGroup], sizes: Mapping[Symbol, int]) -> dict[Symbol, int]:
    """Return the sizes with the caches' added: no spare capacity, and all rows to fill."""
    found = dict(sizes)
    for group in groups:
        before, after = (dims.evaluate(x.shape[group.axis], sizes) for x in group.pairs[0])
        found |= {group.old_capacity: before, group.new_capacity: after, group.filled: after}
    return found


def in_place(
    group: CacheGroup, tensors: Mapping[Value, Any], donated: Set[Value], sizes: dict[Symbol, int]
) -> dict[Value, Array]:
    """If any cache is donated, return for each an array that holds it and can take the update.

    The caches' `sizes` are changed to suit. They share one capacity, so the others move as well.
    """
    given = {old: tensors[old] for old, _ in group.pairs if old in donated}
    if not given or _is_cropped(group, sizes):
        return {}
    kept = {old: tensors[old] for old, _ in group.pairs if old not in donated}
    before, after = sizes[group.old_capacity], sizes[group.new_capacity]
    olds, axis = list(given.values()), group.axis
    # Strided inputs that are not donated have been copied, so only dense ones can be shared.
    shared = _sharing_memory(tensors.values()) if olds[0].flags.c_contiguous else set()
    home = _claimed(olds, axis) if shared.isdisjoint(map(id, olds)) else None
    if home is not None and home.capacity >= after:
        capacity, news = home.capacity, _views(home, olds, after)
    elif after == before:
        shared = shared or _sharing_memory(tensors.values())
        capacity, news = after, [x if _is_free(x, shared) else x.copy() for x in olds]
    else:
        row_bytes = max(1, _bytes_of(olds, axis, 1))
        capacity = max(min(_FIRST_ROWS, _FIRST_BYTES // row_bytes), _GROWTH * after)
        news = _moved(olds, axis, after, capacity)
    sizes |= {
        group.old_capacity: capacity,
        group.new_capacity: capacity,
        group.filled: after - before,
    }
    news += _moved(list(kept.values()), axis, after, capacity) if kept else []
    return dict(zip([*given, *kept], news, strict=True))


def _is_cropped(group: CacheGroup, sizes: Mapping[Symbol, int]) -> bool:
    """Sizes that are spelled differently are often equal, so only a call can tell."""
    old, new = group.pairs[0]
    return any(
        before != after and dims.evaluate(before, sizes) != dims.evaluate(after, sizes)
        for axis, (before, after) in enumerate(zip(old.shape, new.shape, strict=True))
        if axis != group.axis
    )


def _claimed(olds: Sequence[Array], axis: int) -> _Mapping | None:
    """Return the mapping of which these are the latest views, and see that no one else gets it."""
    home = _home_of(olds[0])
    if home is None or home.axis != axis:
        return None
    latest = vars(home).pop("latest", ())  # In one step, so two threads cannot both have them.
    is_same = len(latest) == len(olds) and all(map(operator.is_, map(operator.call, latest), olds))
    return home if is_same and all(x.flags.writeable for x in olds) else None


def _home_of(x: Array) -> _Mapping | None:
    owner = x.base.base if isinstance(x.base, np.ndarray) else x.base
    return owner if isinstance(owner, _Mapping) else None


def _is_free(x: Array, shared: Set[int]) -> bool:
    flags = x.flags
    return flags.writeable and flags.c_contiguous and id(x) not in shared and _home_of(x) is None


def _views(home: _Mapping, olds: Sequence[Array], rows: int) -> list[Array]:
    like, axis = olds[0], home.axis
    shape = (len(olds), *like.shape[:axis], home.capacity, *like.shape[axis + 1 :])
    views = list(np.ndarray(shape, like.dtype, home)[_first(rows, axis + 1)])
    home.latest = list(map(weakref.ref, views))
    return views


def _moved(olds: Sequence[Array], axis: int, rows: int, capacity: int) -> list[Array]:
    size = _bytes_of(olds, axis, capacity)
    try:
        home = _Mapping(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"no capacity for {size} bytes") from None
    home.axis, home.capacity = axis, capacity
    news = _views(home, olds, rows)
    for old, new in zip(olds, news, strict=True):
        new[_first(old.shape[axis], axis)] = old
    return news


def _bytes_of(olds: Sequence[Array], axis: int, rows: int) -> int:
    shape = olds[0].shape
    return len(olds) * math.prod((*shape[:axis], rows, *shape[axis + 1 :])) * olds[0].itemsize


def _first(rows: int, axis: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(rows))


def _sharing_memory(tensors: Iterable[Any]) -> set[int]:
    """Return the ids of arrays that overlap. One array of zeros often stands for every cache."""
    arrays = (x for x in tensors if isinstance(x, np.ndarray) and x.size and x.flags.c_contiguous)
    shared: set[int] = set()
    end = last = 0
    for start, size, name in sorted((address_of(x), x.nbytes, id(x)) for x in arrays):
        if start < end:
            shared |= {name, last}
        if start + size > end:
            end, last = start + size, name
    return shared
