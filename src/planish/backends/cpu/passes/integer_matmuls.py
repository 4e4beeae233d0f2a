"""Rewrites an integer `Dot` for the CPU's dot-product instructions, such as VNNI.

It then has no zero points, and its last index runs over the few values that a lane takes at once.
"""

from __future__ import annotations

from collections.abc import Sequence

from planish.backends.cpu.dots import PanelDot
from planish.backends.cpu.passes.operands import Operands
from planish.backends.cpu.tile import Tile
from planish.backends.integers import excess
from planish.executable.cpu.matmul_units import LONGEST_FLOAT_SUM
from planish.ir import dims, expr
from planish.ir.dims import Index
from planish.ir.dtypes import DType
from planish.ir.expr import TRUE, Expr, Load
from planish.ir.reductions import Dot, Reduce
from planish.ir.scalar import Op
from planish.numerics.integer_operands import NOTHING, Steps
from planish.rewrite.rewriter import Rewriter


def packed(dot: Dot, axes: Sequence[Index], operands: Operands) -> Expr:
    left, right = (Steps.of(side, dot.over) for side in dot.children)
    if left is None or right is None:
        return dot.spelled_out()
    roles, unit = dot.roles(axes), operands.unit_for(dot)
    tile = Tile.for_unit(operands.target, dims.extent_of(roles.columns), unit, DType.int32)
    left, right = left.recoded(unit.left), right.recoded(unit.right)
    if unit.right.is_float:  # A float can hold the value less its zero point.
        right = Steps(right.as_type(unit.right))
    codes, fill = _with_fill(left)
    bare = Dot(dot.over, codes, right.filled, dot.precision)
    over, codes, panels = operands.in_groups(bare, roles, tile, fill)
    factor = expr.cast(codes, DType.int32)
    factor = factor if fill is NOTHING else expr.select(codes.mask, factor, fill)
    sums = PanelDot(over, factor, expr.cast(panels, DType.int32), dot.precision, tile)
    return sums - excess(left, right, dot.over, axes, operands.rewriter)


def _with_fill(left: Steps) -> tuple[Expr, Expr]:
    """Return the quantised values, and the padding for where their load is masked."""
    codes = left.codes
    if left.inside is TRUE:
        return codes, NOTHING
    is_uniform = not dims.indices_in(left.zero.variables)
    if isinstance(codes, Load) and codes.mask is left.inside and is_uniform:
        return codes, left.zero
    return left.filled, NOTHING


def unpacked(dot: Dot, axes: Sequence[Index], rewriter: Rewriter) -> Expr:
    """Return a plain sum, as of a depthwise convolution: in floats, if it is too short to round."""
    left, right = (Steps.of(side, dot.over) for side in dot.children)
    if left is None or right is None or not dims.at_most(dot.extent, LONGEST_FLOAT_SUM):
        return dot.spelled_out()
    weight = right.as_type(DType.float32)
    if rewriter.is_weight(weight):
        weight = rewriter.staged([i for i in (*dot.over, *axes) if i in weight.variables], weight)
    return expr.cast(Reduce(Op.add, dot.over, left.as_type(DType.float32) * weight), DType.int32)
