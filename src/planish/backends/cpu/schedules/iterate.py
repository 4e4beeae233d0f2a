"""Walks through a table, such as those down decision trees.

Several scalar walks are interleaved so that their loads overlap, which is about twice as fast as
gathers are.
"""

from __future__ import annotations

from planish.backends.cpu.codegen.frame import Generated, kernel_frame
from planish.backends.cpu.codegen.llvm import Module
from planish.backends.cpu.codegen.scope import Scope
from planish.backends.cpu.codegen.work import PlainWork
from planish.backends.kernel import Kernel
from planish.executable.cpu.target import Target
from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Load
from planish.ir.terms import substitute

_INTERLEAVED = 8
_ROWS_PER_UNIT = 64
"""They take the same walks one after another, while those walks' tables are in the cache."""
_CYCLES_PER_STEP = 3


def generate(kernel: Kernel, target: Target) -> Generated:
    *rows, _, along = kernel.indices
    count, module = dims.extent_of(rows), Module()
    width = max(min(_INTERLEAVED, dims.estimate(along.extent)), 1)
    groups, blocks = dims.ceildiv(along.extent, width), dims.ceildiv(count, _ROWS_PER_UNIT)
    with (
        kernel_frame(module, kernel, target, target.lanes()) as (frame, root),
        frame.units(root, groups * blocks) as (scope, unit),
    ):
        first = scope.fixed(unit // groups, blocks) * _ROWS_PER_UNIT
        group = scope.fixed(unit % groups, groups)
        starts = [dims.minimum(group * width + k, along.extent - 1) for k in range(width)]
        with scope.loop(count, first, dims.minimum(first + _ROWS_PER_UNIT, count)) as (inner, row):
            at = inner.spread(row, rows)
            _walk(inner, kernel, substitute(kernel.target, at), substitute(kernel.body, at), starts)
    cycles = count * along.extent * (kernel.steps * _CYCLES_PER_STEP)
    return Generated(str(module), PlainWork(groups * blocks, cycles))


def _walk(outer: Scope, kernel: Kernel, place: Load, body: Expr, starts: list[Dim]) -> None:
    state, along = kernel.indices[-2:]
    states = [outer.block.variable(outer[start]) for start in starts]
    left = outer.block.variable(outer[kernel.steps])
    with outer.block.repeat() as (b, again):
        scope, changes = outer.inside(b), outer[0]
        for start, variable in zip(starts, states, strict=True):
            before = scope.named(variable.get(b))
            following = substitute(body, {state: before, along: start})
            variable.set(b, after := scope[expr.cast(following, DType.int64)])
            changes = b.binary("or", changes, b.binary("xor", after, scope[before]))
        left.set(b, steps := b.sub(left.get(b), 1))
        again.set(b, b.binary("and", b.compare("ne", changes, 0), b.compare("sgt", steps, 0)))
    for start, variable in zip(starts, states, strict=True):
        result = expr.as_expr(outer.named(variable.get(outer.block)), body.dtype)
        outer.store(substitute(place, {along: start}), outer[result])
