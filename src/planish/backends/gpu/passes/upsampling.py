"""Turns nearest upsampling and the convolution after it into one sub-pixel convolution.

Taps that fall on one pixel have their weights added, so after a doubling 3x3 becomes 2x2.
Which taps those are depends on the output's phase: its position modulo the factor.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from planish.backends.gpu.codegen.float32 import uses_fmas
from planish.backends.kernel import by_falling_stride
from planish.executable.gpu.target import Target
from planish.ir import dims, expr
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import TRUE, Expr, Load, Select
from planish.ir.graph import Graph
from planish.ir.reductions import Dot, Reduce
from planish.ir.scalar import Op
from planish.ir.terms import substitute, variables_of, walk
from planish.rewrite.rewriter import Rewriter

_FEWEST_ROWS = 512
"""With fewer, reading a filter for each phase costs more than the multiplications saved."""
_MOST_TAPS = 16


@dataclass(frozen=True)
class _Repeat:
    """Along one axis of the image, a tap reads pixel `(position + tap - padding) // factor`."""

    axis: int
    position: Index
    tap: Index
    padding: int
    factor: int

    def pixel_under(self, phase: Dim) -> Dim:
        """Count from the pixel under the first tap."""
        return ((phase - self.padding) % self.factor + self.tap) // self.factor


def fold_upsampling(graph: Graph, target: Target) -> Graph:
    rewriter = Rewriter(graph)

    def folded(dot: Dot, axes: Sequence[Index]) -> Expr | None:
        image, filters, (batch, rows, columns) = dot.left, dot.right, dot.roles(axes)
        if not (isinstance(image, Load) and isinstance(filters, Load) and columns):
            return None
        is_plain = filters.value.dtype is dot.precision and dot.precision.bits >= 16
        is_large = dims.estimate(dims.extent_of(rows)) >= _FEWEST_ROWS
        repeats = [*_repeats(image, rows, dot.over)] if is_plain and is_large else []
        if not repeats or uses_fmas(dot, target):
            return None
        taps = {x.tap: _fresh((x.tap.extent - 1) // x.factor + 1) for x in repeats}
        if (pixel := _pixel(image, repeats, taps)) is None:
            return None
        over = tuple(taps.get(index, index) for index in dot.over)
        phases = {_fresh(x.factor): x for x in repeats}
        falls_there = expr.all_of(
            [expr.equal(x.pixel_under(phase), taps[x.tap]) for phase, x in phases.items()]
        )
        scale = rewriter.staged([*batch, *columns], _headroom(dot, dims.extent_of(taps)))
        sums = Reduce(Op.add, tuple(taps), expr.select(falls_there, filters / scale, 0))
        order = [*batch, *phases, *columns, *by_falling_stride(over, pixel)]
        weight = expr.load(rewriter.store(order, sums, dot.precision), order)
        weight = substitute(weight, {phase: x.position % x.factor for phase, x in phases.items()})
        unfolded = Reduce(Op.add, dot.over, image * filters)
        return _repaired(dot.rebind(over, [pixel, weight]), unfolded) * scale

    return rewriter.replace_anchors(Dot, folded)


def unfolded_sums(body: Expr) -> dict[Select, Reduce]:
    """Return the choices that `fold_upsampling` made, each with what it adds to an infinity."""
    choices = (x for x in walk(body) if isinstance(x, Select) and isinstance(x.otherwise, Dot))
    return {
        choice: x
        for choice in choices
        for x in choice.then.children
        if isinstance(x, Reduce) and x.op is Op.add and choice is _repaired(choice.otherwise, x)
    }


def _repaired(total: Expr, unfolded: Reduce) -> Expr:
    """Weights of both signs make NaN of an infinite pixel, which their sum would not."""
    return expr.select(expr.equal(abs(total), math.inf), total + unfolded, total)


def _fresh(extent: Dim) -> Index:
    [index] = dims.indices_in(dims.fresh_indices([extent]))
    return index


def _repeats(image: Load, rows: Sequence[Index], over: Sequence[Index]) -> Iterator[_Repeat]:
    """Every phase must meet equally many pixels, for a weight of zero would spread a NaN."""
    for axis, at in enumerate(image.index):
        factors = {x.right for x in walk(at) if isinstance(x, dims.FloorDiv)}
        used, others = variables_of(at), variables_of(*dims.with_item(image.index, axis, 0))
        for position, tap, factor in product(used & {*rows}, (used - others) & {*over}, factors):
            if not (isinstance(factor, int) and dims.at_most(tap.extent, _MOST_TAPS)):
                continue
            if (tap.extent - 1) % factor == 0 == position.extent % factor:
                for padding in range(dims.estimate(tap.extent)):
                    if at == (position + tap - padding) // factor:
                        yield _Repeat(axis, position, tap, padding, factor)


def _pixel(image: Load, repeats: Sequence[_Repeat], taps: dict[Index, Index]) -> Expr | None:
    """Return the load under the new taps, if the mask only keeps the old ones inside the image."""
    index, conditions = [*image.index], dict.fromkeys(expr.conjuncts(image.mask))
    for x in repeats:
        size = image.value.shape[x.axis]
        old = expr.conjuncts(expr.in_range([x.position + x.tap - x.padding], [size * x.factor]))
        if not conditions.keys() >= {*old} - {TRUE}:
            return None
        index[x.axis] = (x.position - x.padding) // x.factor + taps[x.tap]
        conditions = {c: None for c in conditions if c not in old}
        conditions[expr.in_range([index[x.axis]], [size])] = None
    pixel = expr.load(image.value, index, expr.all_of([*conditions]))
    return pixel if pixel.variables.isdisjoint(taps) else None


def _headroom(dot: Dot, count: Dim) -> Expr:
    """Return a power of two to divide a filter by, so that sums of its weights cannot overflow."""
    most = 1 << dims.estimate(count).bit_length()
    is_safe = Reduce(Op.max, dot.over, abs(dot.right)) <= float(dot.precision.info.max) / most
    return expr.select(is_safe, expr.const(1, DType.float32), most)
