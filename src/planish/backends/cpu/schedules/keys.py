"""Finds the keys that attention must read, and prefetches rows. Both its schedules use it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from planish.backends.cpu.codegen.scope import Places, Scope
from planish.executable.cpu.abi import LINE_FLOATS
from planish.ir import dims, expr, row_major
from planish.ir.dims import Dim, Index
from planish.ir.expr import Expr
from planish.ir.reductions import Attend
from planish.ir.terms import substitute


def key_range(scope: Scope, attend: Attend, at: Places) -> tuple[Dim, Dim]:
    """Return the first key that a query sees, and the one after its last."""
    if not attend.bounds:
        return 0, attend.extent
    first, stop = (scope.named(scope[scope.at(x, at)]) for x in attend.bounds)
    return first, stop


def blocks_seen(
    unit: Scope, attend: Attend, size: int, queries: Dim, locate: Callable[[Scope, Dim], Places]
) -> tuple[Dim, Dim, Dim]:
    """Return the count of blocks of keys, and the range of those that any of some queries see."""
    count = dims.ceildiv(attend.extent, size)
    if not attend.bounds:
        return count, 0, count
    lowest, highest = (unit.block.variable(unit[x]) for x in (attend.extent, 0))
    with unit.loop(queries) as (each, number):
        b, (first, stop) = each.block, key_range(each, attend, locate(each, number))
        lowest.set(b, b.intrinsic("smin", lowest.get(b), each[first]))
        highest.set(b, b.intrinsic("smax", highest.get(b), each[stop]))
    first, stop = (unit.named(x.get(unit.block)) for x in (lowest, highest))
    return count, first // size, dims.ceildiv(stop, size)


def prefetch_rows(
    scope: Scope, x: Expr, at: Places, along: Sequence[Index], *, is_in_range: bool = False
) -> None:
    """Fetch the rows that `x` reads. Heads lie side by side, so no hardware prefetcher would.

    More than a few lines at a time would stall. A place past the end does no harm, as long as
    nothing is loaded to find it.
    """
    for load in expr.loads_in(x):
        [offset] = load.index
        is_row = bool(along) and dims.stride_along(offset, along[-1]) == 1
        if is_row and not isinstance(offset, int) and (is_in_range or not offset.reads_memory):
            for step in range(0, dims.estimate(dims.extent_of(along)), LINE_FLOATS):
                place = substitute(offset, at | row_major.spread(step, along))
                scope.block.prefetch(scope.address(load.value, place))
