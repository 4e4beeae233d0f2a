"""Scans and scatters, whose steps depend on each other."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from planish.backends.cpu.codegen import arithmetic
from planish.backends.cpu.codegen.frame import Generated, kernel_frame
from planish.backends.cpu.codegen.llvm import Module, Type, constant
from planish.backends.cpu.codegen.scope import Given, Places, Scope, is_contiguous
from planish.backends.cpu.codegen.work import PlainWork
from planish.backends.cpu.schedules.rows import lanes_down_columns
from planish.backends.kernel import Kernel, combined, encoded
from planish.executable.cpu.target import Target
from planish.ir import dims, expr, scalar
from planish.ir.dims import Dim, Index
from planish.ir.expr import TRUE, Check, Expr, Load
from planish.ir.scalar import Op
from planish.ir.terms import substitute, swapped

_CYCLES_PER_ELEMENT = 4


def generate(kernel: Kernel, target: Target) -> Generated:
    # Updates may meet, so a scatter is one unit; a scan has one for each row.
    rows, lanes = () if kernel.kind == "scatter" else kernel.indices[:-1], target.lanes()
    across = rows[-1] if kernel.kind == "scan" and rows and _is_dense(kernel, rows[-1]) else None
    if across is not None and is_contiguous(kernel.body, across, lanes):
        lanes = lanes_down_columns(across, lanes)
    counters = [Index(-1, dims.ceildiv(i.extent, lanes)) if i is across else i for i in rows]
    module = Module()
    with (
        kernel_frame(module, kernel, target, lanes) as (frame, root),
        frame.units(root, dims.extent_of(counters)) as (scope, unit),
    ):
        at = scope.spread(unit, counters)
        place, body = substitute(kernel.target, at), substitute(kernel.body, at)
        if kernel.kind == "scatter":
            _scatter(scope, kernel, kernel.indices, {})
        elif across is None:
            _scan(scope, kernel, place, body)
        else:
            vector = at[counters[-1]]
            for inner, row, active in scope.vectors(across.extent, vector, vector + 1):
                _scan(inner, kernel, *(inner.at(x, {across: row}, active) for x in (place, body)))
    elements = dims.extent_of(kernel.indices)
    units = dims.extent_of(counters) * dims.minimum(elements, 1)
    return Generated(str(module), PlainWork(units, elements * _CYCLES_PER_ELEMENT))


def _is_dense(kernel: Kernel, index: Index) -> bool:
    """Tell whether neighbouring values of `index` have neighbouring, and distinct, targets."""
    return dims.stride_along(kernel.target.index[0], index) == 1


def _scatter(
    scope: Scope,
    kernel: Kernel,
    loops: tuple[Index, ...],
    at: Places,
    active: Expr = TRUE,
) -> None:
    mask = kernel.target.mask
    # A branch pays if it covers a whole row, or if only a bad index makes it go the other way.
    is_sure = isinstance(mask, Check) and mask.ok is mask.result
    is_known = active is TRUE and mask.variables.isdisjoint(loops)
    if mask is not TRUE and is_known and (loops or is_sure):
        bare = replace(kernel, target=Load(kernel.target.value, kernel.target.index, TRUE))
        with scope.when(substitute(mask, at)) as inner:
            _scatter(inner, bare, loops, at)
        return
    if len(loops) == 1 and _is_dense(kernel, loops[0]):
        for inner, position, in_use in scope.vectors(loops[0].extent):
            _scatter(inner, kernel, (), at | {loops[0]: position}, in_use)
        return
    if loops:
        with scope.loop(loops[0].extent) as (inner, position):
            _scatter(inner, kernel, loops[1:], at | {loops[0]: position})
        return
    old = Given("old", kernel.target.dtype)
    new = swapped(combined(kernel, kernel.body), kernel.target, old)
    place = scope.at(kernel.target, at, active)
    if isinstance(place, Load):
        scope.bind(old, scope.load(place))
        scope.store(place, scope[scope.at(new, at, active)])


def _scan(scope: Scope, kernel: Kernel, place: Load, body: Expr) -> None:
    assert kernel.op is not None and kernel.stored is not None
    along, running = kernel.indices[-1], Given("running", body.dtype)
    start = scalar.identity(kernel.op, body.dtype)
    start = -0.0 if start == 0 and body.dtype.is_float else start
    is_across = scope.lane in place.variables
    # Sums of floats stay in order, so that those of positive numbers never fall.
    is_exact = not body.dtype.is_float or kernel.op in (Op.min, Op.max)
    is_along = is_exact and not is_across and _is_dense(kernel, along) and not body.loops
    is_along = is_along and dims.estimate(along.extent) >= scope.lanes
    lanes = scope.lanes if is_across or is_along else 1
    nothing = constant(start, Type(arithmetic.element_of(body.dtype), lanes))
    total = scope.block.variable(nothing)
    result = encoded(expr.cast(running, kernel.stored.compute), kernel.stored)
    for inner, at, active in scope.vectors(along.extent) if is_along else _in_order(scope, along):
        b, term = inner.block, inner.at(body, {along: at}, active)
        x = inner.vector(term) if lanes > 1 else inner[term]
        for step in range(lanes.bit_length() - 1 if is_along else 0):
            earlier = b.shuffle(nothing, x, range(lanes - (1 << step), 2 * lanes - (1 << step)))
            x = arithmetic.apply(b, kernel.op, body.dtype, [earlier, x])
        inner.bind(running, x := arithmetic.apply(b, kernel.op, body.dtype, [total.get(b), x]))
        total.set(b, b.shuffle(x, x, [lanes - 1] * lanes) if is_along else x)
        inner.store(inner.at(place, {along: at}, active), inner[result])


def _in_order(scope: Scope, index: Index) -> Iterator[tuple[Scope, Dim, Expr]]:
    with scope.loop(index.extent) as (inner, at):
        yield inner, at, TRUE
