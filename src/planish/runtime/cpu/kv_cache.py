"""Where the caches of a call lie: copied to new arrays, or changed in place if they are donated.

Caches that grow share a mapping with room for more rows, and the caller gets views of the rows in
use. Only the latest views of a mapping may grow, or they would overwrite a later result.
"""

from __future__ import annotations

import math
import mmap
import operator
import weakref
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from planish.executable.cpu.code import Caches
from planish.ir import dims
from planish.ir.dims import Symbol
from planish.ir.dtypes import Array
from planish.ir.expr import Value
from planish.runtime.cpu.memory import address_of

_FIRST_ROWS, _FIRST_BYTES = 256, 256 << 20
"""The least room: so many rows, or fewer if they are large."""
_GROWTH = 2


class _Mapping(mmap.mmap):
    """Its pages take no memory until they are written."""

    axis: int
    room: int
    latest: Sequence[weakref.ref[Array]]


def when_copied(groups: Sequence[Caches], sizes: Mapping[Symbol, int]) -> dict[Symbol, int]:
    """Return the sizes with those of the caches added: no room to spare, and all rows to fill."""
    found = dict(sizes)
    for group in groups:
        before, after = (dims.evaluate(x.shape[group.axis], sizes) for x in group.pairs[0])
        found |= {group.past_room: before, group.present_room: after, group.filled: after}
    return found


def in_place(
    group: Caches, tensors: Mapping[Value, Any], donated: Set[Value], sizes: dict[Symbol, int]
) -> dict[Value, Array]:
    """Return for each past an array that holds it and can become its present, if any is donated.

    The caches' `sizes` are changed to suit. They share one room, so the others move as well.
    """
    given = {past: tensors[past] for past, _ in group.pairs if past in donated}
    if not given or _is_cropped(group, sizes):
        return {}
    kept = {past: tensors[past] for past, _ in group.pairs if past not in donated}
    before, after = sizes[group.past_room], sizes[group.present_room]
    pasts, axis = list(given.values()), group.axis
    # Strided inputs that are not donated have been copied, so only dense ones can be shared.
    shared = _sharing_memory(tensors.values()) if pasts[0].flags.c_contiguous else set()
    home = _claimed(pasts, axis) if shared.isdisjoint(map(id, pasts)) else None
    if home is not None and home.room >= after:
        room, presents = home.room, _views(home, pasts, after)
    elif after == before:
        shared = shared or _sharing_memory(tensors.values())
        room, presents = after, [x if _is_free(x, shared) else x.copy() for x in pasts]
    else:
        row_bytes = max(1, _bytes_of(pasts, axis, 1))
        room = max(min(_FIRST_ROWS, _FIRST_BYTES // row_bytes), _GROWTH * after)
        presents = _moved(pasts, axis, after, room)
    sizes |= {group.past_room: room, group.present_room: room, group.filled: after - before}
    presents += _moved(list(kept.values()), axis, after, room) if kept else []
    return dict(zip([*given, *kept], presents, strict=True))


def _is_cropped(group: Caches, sizes: Mapping[Symbol, int]) -> bool:
    """Sizes that are spelled differently are often equal, so only a call can tell."""
    past, present = group.pairs[0]
    return any(
        before != after and dims.evaluate(before, sizes) != dims.evaluate(after, sizes)
        for axis, (before, after) in enumerate(zip(past.shape, present.shape, strict=True))
        if axis != group.axis
    )


def _claimed(pasts: Sequence[Array], axis: int) -> _Mapping | None:
    """Return the mapping of which these are the latest views, and see that no one else gets it."""
    home = _home_of(pasts[0])
    if home is None or home.axis != axis:
        return None
    latest = vars(home).pop("latest", ())  # In one step, so two threads cannot both have them.
    is_same = len(latest) == len(pasts) and all(
        map(operator.is_, map(operator.call, latest), pasts)
    )
    return home if is_same and all(x.flags.writeable for x in pasts) else None


def _home_of(x: Array) -> _Mapping | None:
    owner = x.base.base if isinstance(x.base, np.ndarray) else x.base
    return owner if isinstance(owner, _Mapping) else None


def _is_free(x: Array, shared: Set[int]) -> bool:
    flags = x.flags
    return flags.writeable and flags.c_contiguous and id(x) not in shared and _home_of(x) is None


def _views(home: _Mapping, pasts: Sequence[Array], rows: int) -> list[Array]:
    like, axis = pasts[0], home.axis
    shape = (len(pasts), *like.shape[:axis], home.room, *like.shape[axis + 1 :])
    views = list(np.ndarray(shape, like.dtype, home)[_first(rows, axis + 1)])
    home.latest = list(map(weakref.ref, views))
    return views


def _moved(pasts: Sequence[Array], axis: int, rows: int, room: int) -> list[Array]:
    size = _bytes_of(pasts, axis, room)
    try:
        home = _Mapping(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"no room for {size} bytes") from None
    home.axis, home.room = axis, room
    presents = _views(home, pasts, rows)
    for past, present in zip(pasts, presents, strict=True):
        present[_first(past.shape[axis], axis)] = past
    return presents


def _bytes_of(pasts: Sequence[Array], axis: int, rows: int) -> int:
    shape = pasts[0].shape
    return len(pasts) * math.prod((*shape[:axis], rows, *shape[axis + 1 :])) * pasts[0].itemsize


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
