"""Padded 16-bit convolutions by cuDNN.

float32 is left out, for there cuDNN may pick Winograd's method, which spreads rounding errors.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from planish.backends.gpu.codegen.emitter import bare_load
from planish.backends.gpu.job import KernelJob
from planish.backends.gpu.libraries.epilogue import Epilogue, may_round
from planish.backends.gpu.libraries.views import HALVES, Axis, strided, view_of
from planish.backends.kernel import offset_of
from planish.executable.gpu.candidates import Candidate
from planish.executable.gpu.libraries import Convolution, View
from planish.ir import dims, expr
from planish.ir.dims import Dim, Index
from planish.ir.expr import Apply, Expr
from planish.ir.reductions import Dot, reductions_in
from planish.ir.scalar import Op

LEAST_WORK = 1 << 33
"""Multiplications. cuDNN fuses nothing, and may take a second to plan."""


@dataclass(frozen=True)
class _Slide:
    """Along one axis, a tap reads pixel `position * stride + tap * dilation - padding`."""

    position: Index
    tap: Index
    stride: int
    dilation: int
    padding: int
    length: int

    @property
    def pixel(self) -> Dim:
        return self.position * self.stride + self.tap * self.dilation - self.padding


def candidates(job: KernelJob, dot: Dot) -> list[Candidate]:
    """Offer cuDNN if the sizes are fixed: it plans afresh for each new one."""
    kernel, dtype = job.kernel, dot.precision
    if kernel.symbols or dtype not in HALVES or reductions_in(kernel.body) != [dot]:
        return []
    load, (groups, rows, members) = bare_load(dot.left, dtype), dot.roles(kernel.indices)
    work = dims.estimate(dims.extent_of(kernel.indices) * dot.extent)
    if load is None or work < LEAST_WORK or not may_round(kernel, dtype):
        return []
    slides = _slides(load.mask, rows, dot.over)
    if len(slides) not in (2, 3):
        return []
    positions, taps = [x.position for x in slides], [x.tap for x in slides]
    items = [index for index in rows if index not in positions]
    channels = [index for index in dot.over if index not in taps]

    # Given an index of its own for each axis's pixel, the offset must need no position or tap.
    offset, pixels = offset_of(load), [Index(-2 - n, x.length) for n, x in enumerate(slides)]
    for slide, pixel in zip(slides, pixels, strict=True):
        offset += (pixel - slide.pixel) * (
            (dims.stride_along(offset, slide.tap) or 0) // slide.dilation
        )
    axes: list[Axis] = [items, [*groups, *channels], *([pixel] for pixel in pixels)]
    form = strided(offset, axes)
    filters = view_of(kernel, dot.right, dtype, [[*groups, *members], channels, *zip(taps)])
    if form is None or filters is None:
        return []
    shape = tuple(map(dims.extent_of, axes))
    epilogue = Epilogue(job, [dot], [*items, *positions, *groups, *members], dtype)
    call = Convolution(
        epilogue.out([items, [*groups, *members], *zip(positions)]),
        View(kernel.buffers.index(load.value), dtype, form[0], shape, tuple(form[1:])),
        filters,
        tuple(x.padding for x in slides),
        tuple(x.stride for x in slides),
        tuple(x.dilation for x in slides),
        dims.estimate(dims.extent_of(groups)),
    )
    return [epilogue.after(call)]


def _slides(mask: Expr, rows: Axis, over: Axis) -> list[_Slide]:
    """Return the axes, if the mask is that of equal padding at both ends of each, and no more."""
    slacks, slides = set(_slacks(mask)), []
    for position, tap in ((position, tap) for position in rows for tap in over):
        forms = [strided(x, [[position], [tap]]) for x in slacks if x is not None]
        match [[*map(dims.estimate, form)] for form in forms if form and all(form[1:])]:
            case [*bounds] if lower := [x for x in bounds if min(x[1:]) > 0]:
                start, stride, dilation = lower[0]
            case _:
                continue
        count, span = dims.estimate(position.extent), (dims.estimate(tap.extent) - 1) * dilation + 1
        # An upper bound that always holds has been dropped from the mask.
        upper = [x[0] + start + 1 for x in bounds if x[1:] == [-stride, -dilation]]
        length = min(upper, default=(count - 1) * stride + span + start)
        slide = _Slide(position, tap, stride, dilation, -start, length)
        if start < 0 and (length - 2 * start - span) // stride + 1 == count:
            slacks -= {slide.pixel, length - 1 - slide.pixel}
            slides.append(slide)
    is_distinct = len({x.position for x in slides}) == len({x.tap for x in slides}) == len(slides)
    return slides if is_distinct and not slacks else []


def _slacks(mask: Expr) -> Iterator[Dim | None]:
    """Yield for each of a mask's conditions what it needs to be at least 0, if it is like that."""
    if isinstance(mask, Apply) and mask.op is Op.and_:
        for operand in mask.operands:
            yield from _slacks(operand)
    elif isinstance(mask, Apply) and mask.op in (Op.le, Op.lt):
        a, b = map(expr.as_dim, mask.operands)
        yield None if a is None or b is None else b - a - int(mask.op is Op.lt)
    else:
        yield None
