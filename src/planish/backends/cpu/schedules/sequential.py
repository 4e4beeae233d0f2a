"""Scans and scatters, whose steps depend on each other."""

from __future__ import annotations

from planish.backends.cpu.codegen import arithmetic
from planish.backends.cpu.codegen.frame import Generated, kernel_frame
from planish.backends.cpu.codegen.llvm import Module, Type, constant
from planish.backends.cpu.codegen.scope import Given, Places, Scope
from planish.backends.cpu.codegen.work import PlainWork
from planish.backends.kernel import Kernel, combined, encoded
from planish.executable.cpu.target import Target
from planish.ir import dims, expr, scalar
from planish.ir.dims import Index
from planish.ir.expr import TRUE, Expr, Load
from planish.ir.terms import substitute, swapped

_CYCLES_PER_ELEMENT = 4


def generate(kernel: Kernel, target: Target) -> Generated:
    # Updates may meet, so a scatter is one unit; a scan has one for each row.
    rows, lanes = () if kernel.kind == "scatter" else kernel.indices[:-1], target.lanes()
    across = rows[-1] if kernel.kind == "scan" and rows and _is_dense(kernel, rows[-1]) else None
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
    along, so_far = kernel.indices[-1], Given("so_far", body.dtype)
    start = scalar.identity(kernel.op, body.dtype)
    start = -0.0 if start == 0 and body.dtype.is_float else start
    lanes = scope.lanes if scope.lane in place.variables else 1
    total = scope.block.variable(constant(start, Type(arithmetic.element_of(body.dtype), lanes)))
    with scope.loop(along.extent) as (inner, at):
        inner.bind(so_far, total.get(inner.block))
        running = expr.apply(kernel.op, so_far, substitute(body, {along: at}))
        total.set(inner.block, inner[running])
        result = encoded(expr.cast(running, kernel.stored.compute), kernel.stored)
        inner.store(substitute(place, {along: at}), inner[result])
