"""Maps that transpose an operand, a square of vectors at a time, in registers."""

from __future__ import annotations

from typing import Any, NamedTuple

from planish.backends.cpu.codegen import tiles
from planish.backends.cpu.codegen.frame import Generated, kernel_frame
from planish.backends.cpu.codegen.llvm import Module
from planish.backends.cpu.codegen.scope import Given, Places, Scope, element
from planish.backends.cpu.codegen.shuffles import WIDEST_STRIDE
from planish.backends.cpu.codegen.work import PlainWork
from planish.backends.kernel import Kernel
from planish.executable.cpu.target import Target
from planish.ir import dims, expr
from planish.ir.dims import Dim, Index
from planish.ir.expr import FALSE, TRUE, Expr, Load, Value
from planish.ir.terms import swapped
from planish.rewrite.analysis import cost_of, has_checks

_CYCLES_PER_VECTOR = 8
_FEWEST_ELEMENTS = 1 << 14
_TYPICAL_SIZE = 256


class Transposed(NamedTuple):
    source: Load
    across: Index
    """The index along which it reads contiguous memory."""
    lanes: int


def transposed_operand(kernel: Kernel, target: Target) -> Transposed | None:
    """Return the one load that runs across the rows of the result, if the kernel has such."""
    body, place = kernel.body, kernel.target
    if body.loops or not kernel.indices:
        return None
    (*others, last), loads = kernel.indices, expr.loads_in(body)
    if any(x.mask is not TRUE or expr.loads_in(*x.index) for x in (place, *loads)):
        return None
    strided = [x for x in loads if dims.stride_along(x.index[0], last) not in (0, 1)]
    if len(strided) != 1 or dims.stride_along(place.index[0], last) != 1 or has_checks(body):
        return None
    [source] = strided
    is_large = dims.estimate(dims.extent_of(kernel.indices), _TYPICAL_SIZE) >= _FEWEST_ELEMENTS
    shortest = WIDEST_STRIDE + 1 if is_large else target.lanes()
    for index in others if is_large or body is source else ():
        side = min(dims.estimate(i.extent) for i in (index, last))
        if side >= shortest and dims.stride_along(source.index[0], index) in (1, -1):
            lanes = max(4, target.vector_bytes // max(4, source.dtype.itemsize))
            return Transposed(source, index, min(lanes, 1 << (side - 1).bit_length()))
    return None


def generate(kernel: Kernel, operand: Transposed, target: Target) -> Generated:
    module, last, (source, across, lanes) = Module(), kernel.indices[-1], operand
    outer = [index for index in kernel.indices[:-1] if index is not across]
    squares = [
        Index(-2 - n, dims.ceildiv(index.extent, lanes)) for n, index in enumerate((across, last))
    ]
    units = dims.extent_of([*outer, *squares])
    with (
        kernel_frame(module, kernel, target, lanes) as (frame, root),
        frame.units(root, units) as (each, unit),
    ):
        buffer = frame.scratch(root, lanes * lanes, source.dtype)
        places = each.spread(unit, [*outer, *squares])
        top, left = (places.pop(square) * lanes for square in squares)
        places |= {across: top, last: left}
        is_whole = expr.in_range([top + lanes - 1, left + lanes - 1], [across.extent, last.extent])
        for is_edge, condition in ((False, is_whole), (True, ~is_whole)):
            if condition is not FALSE:
                with each.when(condition) as scope:
                    _square(scope, kernel, operand, buffer, places, is_edge=is_edge)
    cycles = units * lanes * (_CYCLES_PER_VECTOR + cost_of(kernel.body) // 2)
    return Generated(str(module), PlainWork(units, cycles))


def _square(
    outer: Scope,
    kernel: Kernel,
    operand: Transposed,
    buffer: Value,
    corner: Places,
    *,
    is_edge: bool,
) -> None:
    """Arithmetic is done in a loop over the rows in `buffer`, so that it is compiled only once."""
    last, (source, across, _), lane = kernel.indices[-1], operand, outer.lane

    def at(term: Expr, row: Dim, column: Dim) -> Any:
        row, column = corner[across] + row, corner[last] + column
        inside = expr.less(row, across.extent) & expr.less(column, last.extent) if is_edge else TRUE
        return outer.at(term, corner | {across: row, last: column}, inside)

    columns = [outer.load(at(source, lane, n)) for n in range(outer.lanes)]
    is_copy = kernel.body is source
    for n, row in enumerate(tiles.transpose(outer.block, columns)):
        place = at(kernel.target, n, lane) if is_copy else element(buffer, n * outer.lanes + lane)
        outer.store(place, row)
    if not is_copy:
        body = swapped(kernel.body, source, given := Given("source", source.dtype))
        rows = dims.minimum(outer.lanes, across.extent - corner[across]) if is_edge else None
        with outer.loop(outer.lanes, 0, rows) as (scope, step):
            scope.bind(given, scope.load(element(buffer, step * outer.lanes + lane)))
            scope.store(at(kernel.target, step, lane), scope[at(body, step, lane)])
