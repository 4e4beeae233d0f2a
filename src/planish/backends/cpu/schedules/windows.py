"""Depthwise convolutions, convolutions with narrow groups, and pooling, on channels-last data.

Several neighbouring outputs are computed at once, so each input vector is loaded once for all the
windows that hold it, and their sums do not wait for each other.
"""

from __future__ import annotations

from dataclasses import replace

from planish.backends.cpu.codegen.frame import Generated, kernel_frame
from planish.backends.cpu.codegen.llvm import Module
from planish.backends.cpu.codegen.reducing import reduce_together
from planish.backends.cpu.codegen.scope import Given, Places, Scope, is_contiguous
from planish.backends.cpu.codegen.work import WindowWork
from planish.backends.cpu.schedules.pixels import MOST_CHANNELS, PixelTable, slides_in
from planish.backends.kernel import Kernel
from planish.executable.cpu.target import Target
from planish.ir import dims, expr, row_major
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.reductions import Reduce, reductions_in
from planish.ir.terms import substitute, swapped

_MOST_TAPS_ACROSS = 32
_MOST_TAPS = 256
_MOST_TOGETHER = 8
"""Enough sums to keep two FMA ports busy. With a row of weights, they fit in 16 registers."""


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


def with_groups_joined(kernel: Kernel, target: Target) -> Kernel:
    """Make one loop of a convolution's groups and their few filters, so that they fill vectors."""
    found = reductions_in(kernel.body)
    if len(found) != 1 or len(kernel.indices) < 3:
        return kernel
    (*outer, group, member), [window] = kernel.indices, found
    shared = (x for x in expr.loads_in(window) if x.variables & {group, member} == {group})
    image = next(shared, None)
    is_narrow = isinstance(member.extent, int) and dims.mod(target.lanes() // 2, member.extent) == 0
    if image is None or not is_narrow:
        return kernel
    over = sorted(window.over, key=lambda index: dims.stride_along(image.index[0], index) != 1)
    body = swapped(kernel.body, window, window.rebind(over, window.children))
    channel = Index(group.number, group.extent * member.extent)
    places = row_major.spread(channel, [group, member])
    place, body = substitute(kernel.target, places), substitute(body, places)
    joined = replace(kernel, indices=(*outer, channel), target=place, body=body)
    return kernel if window_of(joined, target) is None else joined


def generate(kernel: Kernel, window: Reduce, target: Target) -> Generated:
    *outer, x, channel = kernel.indices
    together = outputs_together(x.extent)
    chunk = Index(-2, dims.ceildiv(channel.extent, MOST_CHANNELS))
    block = Index(-1, dims.ceildiv(x.extent, together))
    units = dims.extent_of([*outer, chunk, block])
    module = Module()
    with kernel_frame(module, kernel, target, target.lanes()) as (frame, root):
        slide = next(slides_in(window, x, channel), None)
        table = PixelTable(frame, root, window, slide, together) if slide else None
        with frame.units(root, units) as (unit, number):
            at = unit.spread(number, [*outer, chunk, block])
            start, at[channel] = at.pop(block) * together, at.pop(chunk) * MOST_CHANNELS
            with unit.when(expr.at_most(together, x.extent)) as scope:
                # The last block steps back over the one before it, and stores the same values.
                last = x.extent - together
                first = scope.fixed(dims.minimum(start, last), last + 1)
                _outputs(scope, kernel, window, table, at | {x: first}, together)
            if not dims.at_most(together, x.extent):
                is_narrow = expr.less(x.extent, together)
                with unit.when(is_narrow) as few, few.loop(x.extent) as (scope, n):
                    _outputs(scope, kernel, window, table, at | {x: n}, 1)
    vectors = dims.ceildiv(dims.minimum(channel.extent, MOST_CHANNELS), target.lanes())
    cycles = units * together * vectors * window.extent
    work = WindowWork(dims.extent_of(outer), chunk.extent * block.extent, cycles)
    return Generated(str(module), work)


def outputs_together(width: Dim) -> int:
    most = _MOST_TOGETHER
    if isinstance(width, int):
        # An odd count that divides a width divides its halves too, so a pyramid shares one kernel.
        return most - 1 if width % (most - 1) == 0 else -(-width // -(-width // most))
    # As many as there are sure to be, if that is enough; or the last width of the usual pyramid.
    return next((n for n in range(most, most // 2, -1) if dims.at_most(n, width)), most - 1)


def _outputs(
    outer: Scope, kernel: Kernel, window: Reduce, table: PixelTable | None, corner: Places,
    count: int,
) -> None:  # fmt: skip
    """Compute a chunk of the channels of `count` neighbours."""
    *_, x, channel = kernel.indices
    result = Given("result", window.dtype)
    epilogue = swapped(kernel.body, window, result)
    windows = [table.window_of(n) if table else window for n in range(count)]
    outer = table.fill(outer, corner) if table else outer
    start, vectors = corner[channel] // outer.lanes, dims.ceildiv(channel.extent, outer.lanes)
    stop = dims.minimum(start + MOST_CHANNELS // outer.lanes, vectors)
    for vector, position, active in outer.vectors(channel.extent, start, stop):
        every = [corner | {x: corner[x] + n, channel: position} for n in range(count)]
        placed = [vector.at(each, at, active) for each, at in zip(windows, every, strict=True)]
        for at, total in zip(every, reduce_together(vector, placed), strict=True):
            scope = vector.given(result, total)
            scope.store(scope.at(kernel.target, at, active), scope[scope.at(epilogue, at, active)])
