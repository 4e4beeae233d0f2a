"""Has the kernel before them make small updates in place, such as the writes to a KV cache.

The rotation of Q and the writes of K and V are then one launch, where each took a microsecond.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from planish.backends.gpu.passes.copies import paired_launches
from planish.backends.gpu.terms import Kept
from planish.backends.kernel import Launch, encoded
from planish.ir import dims, expr
from planish.ir.dims import Dim, Index
from planish.ir.expr import TRUE, Load, Value
from planish.ir.graph import Compute, Map, SliceUpdate
from planish.ir.terms import substitute, walk

_MOST_LEVELS = 48


def launches_with_updates(nodes: Sequence[Compute], arena: Container[Value]) -> Iterator[Launch]:
    """The memory plan says nothing of a value outside the arena, so its update can come earlier."""
    order: list[Compute] = []
    lasts: dict[Compute, Compute] = {}
    """For each merged node, the last that it stands for."""
    for output, group in groupby(nodes, lambda node: node.output):
        *fills, update = writers = [*group]
        is_movable = order and output not in arena and _are_independent(order[-1], writers)
        if is_movable and (merged := _merged(order[-1], update)):
            lasts[merged] = update
            order[-1:] = *fills, merged
        else:
            order += writers
    for launch in paired_launches(order):
        if last := lasts.get(launch.node):
            launch = Launch(replace(launch.kernel, in_place=True), launch.values, last)
        yield launch


def _are_independent(host: Compute, writers: Sequence[Compute]) -> bool:
    """The fill of a cache reads the old one, which is the same memory if it is donated."""
    *fills, update = writers
    overwritten = {update.output, *(value for fill in fills for value in fill.inputs)}
    kept = {x.target.value for x in walk(*host.terms) if isinstance(x, Kept)}
    written, read = {host.output, *kept}, {x for node in writers for x in node.inputs}
    return overwritten.isdisjoint(host.inputs) and written.isdisjoint(read)


def _merged(host: Compute, update: Compute) -> Compute | None:
    if not (isinstance(update, SliceUpdate) and update.in_place) or update.update.loops:
        return None
    if isinstance(host, SliceUpdate) and host.in_place and host.mask is TRUE:
        indices, body = host.over, host.update
    elif isinstance(host, Map):
        indices, body = dims.indices_in(host.axes), host.body
    else:
        return None
    if body.loops or body.height + update.update.height > _MOST_LEVELS:
        return None
    if host.output.dtype is not update.output.dtype or host.output.dtype.bits < 16:
        return None
    if (places := _embedding(update.over, indices)) is None:
        return None
    inside = expr.in_range([*places.values()], [index.extent for index in places])
    target = Load(update.output, update.target, update.mask)
    new, element = (expr.only_if(inside, substitute(x, places)) for x in (update.update, target))
    if not isinstance(element, Load):
        return None
    body = Kept(body, encoded(new, update.output.dtype), element)
    origins = tuple(dict.fromkeys(host.origins + update.origins))
    if isinstance(host, SliceUpdate):
        return replace(host, update=body, origins=origins)
    return replace(host, body=body, origins=origins)


def _embedding(own: Sequence[Index], others: Sequence[Index]) -> dict[Index, Dim] | None:
    """Pair each index with one that is at least as long. Both run through memory with the last."""
    if not own or len(own) != len(others) or own[-1].extent != others[-1].extent:
        return None
    places: dict[Index, Dim] = {own[-1]: others[-1]}
    for fits in (lambda a, b: a == b, dims.at_most):
        for index in (x for x in own if x not in places):
            free = (x for x in others if x not in places.values() and fits(index.extent, x.extent))
            if (place := next(free, None)) is not None:
                places[index] = place
    return places if len(places) == len(own) else None
