"""Depthwise convolutions and pools on channels-last data.

Several neighbouring outputs are computed at once, so each input vector is loaded once for all the
windows that hold it, and their sums do not wait for each other.
"""

from __future__ import annotations

from collections.abc import Sequence

from planish.backends.cpu.frame import Generated, fixed_places, kernel_frame
from planish.backends.cpu.llvm import Module
from planish.backends.cpu.reducing import reduce_together
from planish.backends.cpu.scope import Given, Scope, is_contiguous
from planish.backends.cpu.target import Target
from planish.backends.cpu.work import PlainWork
from planish.backends.kernel import Kernel
from planish.ir import dims, expr
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.reductions import Reduce, reductions_in
from planish.ir.terms import rewrite

_MOST_TAPS_ACROSS = 16
_MOST_TAPS = 256


def window_of(kernel: Kernel, target: Target) -> Reduce | None:
    """Return the kernel's one reduction, if it slides along the last index but one."""
    found = reductions_in(kernel.body)
    if len(found) != 1 or not isinstance(window := found[0], Reduce) or len(kernel.indices) < 2:
        return None
    x, channel = kernel.indices[-2:]
    tap, taps = window.over[-1], window.extent
    if window.dtype is not DType.float32 or not window.variables.issuperset(kernel.indices):
        return None
    is_small = dims.at_most(tap.extent, _MOST_TAPS_ACROSS) and dims.at_most(taps, _MOST_TAPS)
    slides = any({x, tap} <= load.variables for load in expr.loads_in(window))
    has_vectors = dims.estimate(channel.extent) >= target.lanes() // 2
    suits = is_small and isinstance(taps, int) and slides and has_vectors
    return window if suits and is_contiguous(window, channel, target.lanes()) else None


def generate(kernel: Kernel, window: Reduce, target: Target) -> Generated:
    *outer, x, channel = kernel.indices
    together = _best_count(x.extent, target.registers // 4)
    block = Index(-1, dims.ceildiv(x.extent, together))
    units = dims.extent_of([*outer, block])
    module = Module()
    with (
        kernel_frame(module, kernel, target.lanes()) as (frame, root),
        frame.units(root, units) as (unit, number),
    ):
        at = fixed_places(unit, number, [*outer, block])
        start = at.pop(block) * together
        with unit.when(expr.at_most(together, x.extent)) as scope:
            # The last block steps back over the one before it, and stores the same values there.
            first = scope.fixed(dims.minimum(start, x.extent - together), x.extent - together + 1)
            _outputs(scope, kernel, window, [at | {x: first + n} for n in range(together)])
        if not isinstance(x.extent, int):
            with unit.when(expr.less(x.extent, together)) as few, few.loop(x.extent) as (scope, n):
                _outputs(scope, kernel, window, [at | {x: n}])
    cycles = units * together * dims.ceildiv(channel.extent, target.lanes()) * window.extent
    return Generated(str(module), PlainWork(units, cycles))


def _best_count(width: Dim, most: int) -> int:
    if not isinstance(width, int):
        return most
    return -(-width // -(-width // most))


def _outputs(
    outer: Scope, kernel: Kernel, window: Reduce, places: Sequence[dict[Index, Dim]]
) -> None:
    channel, result = kernel.indices[-1], Given("result", window.dtype)
    epilogue = rewrite(kernel.body, lambda term, _: result if term is window else None)
    for vector, position, active in outer.vectors(channel.extent):
        every = [at | {channel: position} for at in places]
        totals = reduce_together(vector, [vector.at(window, at, active) for at in every])
        for at, total in zip(every, totals, strict=True):
            scope = vector.given(result, total)
            scope.store(scope.at(kernel.target, at, active), scope[scope.at(epilogue, at, active)])
