"""Copies that transpose, a square of vectors at a time, in registers."""

from __future__ import annotations

from planish.backends.cpu.codegen import tiles
from planish.backends.cpu.codegen.frame import Generated, kernel_frame
from planish.backends.cpu.codegen.llvm import Module
from planish.backends.cpu.codegen.scope import Places, Scope
from planish.backends.cpu.codegen.work import PlainWork
from planish.backends.kernel import Kernel
from planish.executable.cpu.target import Target
from planish.ir import dims, expr
from planish.ir.dims import Dim, Index
from planish.ir.expr import FALSE, TRUE, Expr, Load

_CYCLES_PER_VECTOR = 8


def source_index(kernel: Kernel, target: Target) -> Index | None:
    """If a kernel is such a copy, return the index along which it reads contiguous memory."""
    source, place = kernel.body, kernel.target
    if not isinstance(source, Load) or not kernel.indices or source.mask & place.mask is not TRUE:
        return None
    *others, last = kernel.indices
    if {source.value.dtype.bits, place.value.dtype.bits} != {32}:
        return None
    if dims.stride_along(place.index[0], last) != 1 or expr.loads_in(*place.index, *source.index):
        return None
    if dims.stride_along(source.index[0], last) in (0, 1):
        return None
    for index in others:
        fills_vectors = min(dims.estimate(i.extent) for i in (index, last)) >= target.lanes()
        if fills_vectors and dims.stride_along(source.index[0], index) == 1:
            return index
    return None


def generate(kernel: Kernel, across: Index, target: Target) -> Generated:
    module, lanes, last = Module(), target.lanes(), kernel.indices[-1]
    outer = [index for index in kernel.indices[:-1] if index is not across]
    squares = [
        Index(-2 - n, dims.ceildiv(index.extent, lanes)) for n, index in enumerate((across, last))
    ]
    units = dims.extent_of([*outer, *squares])
    with (
        kernel_frame(module, kernel, target, lanes) as (frame, root),
        frame.units(root, units) as (each, unit),
    ):
        places = each.spread(unit, [*outer, *squares])
        top, left = (places.pop(square) * lanes for square in squares)
        places |= {across: top, last: left}
        is_whole = expr.in_range([top + lanes - 1, left + lanes - 1], [across.extent, last.extent])
        for is_edge, condition in ((False, is_whole), (True, ~is_whole)):
            if condition is not FALSE:
                with each.when(condition) as scope:
                    _copy_square(scope, kernel, across, places, is_edge=is_edge)
    return Generated(str(module), PlainWork(units, units * lanes * _CYCLES_PER_VECTOR))


def _copy_square(
    scope: Scope, kernel: Kernel, across: Index, corner: Places, *, is_edge: bool
) -> None:
    last = kernel.indices[-1]

    def at(term: Expr, row: Dim, column: Dim) -> Load:
        row, column = corner[across] + row, corner[last] + column
        inside = expr.less(row, across.extent) & expr.less(column, last.extent) if is_edge else TRUE
        placed: Load = scope.at(term, corner | {across: row, last: column}, inside)
        return placed

    columns = [scope.load(at(kernel.body, scope.lane, n)) for n in range(scope.lanes)]
    for n, row in enumerate(tiles.transpose(scope.block, columns)):
        scope.store(at(kernel.target, n, scope.lane), row)
