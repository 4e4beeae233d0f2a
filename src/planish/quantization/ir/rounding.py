"""Rounds weights to quantised values and scales.

The rounding is itself a few maps, so it runs compiled, on the device, as weights are prepared.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from planish.ir import dims, expr
from planish.ir.dims import Dim, Shape, with_item
from planish.ir.dtypes import DType
from planish.ir.expr import TRUE, Expr, Load, Value
from planish.ir.reductions import reduce
from planish.ir.scalar import Op
from planish.numerics.quantized_weights import Quantized
from planish.numerics.ranges import clamped
from planish.rewrite.rewriter import Rewriter

_TINY = 1e-30
_CANDIDATES = 16
"""They lie along the lanes of a vector, whichever way the weights are laid out."""


def largest(dtype: DType) -> float:
    return float(dtype.info.max)


def least_scale(dtype: DType) -> float:
    """Dividing by a scale of this type does not overflow from here on."""
    return max(float(dtype.info.smallest_subnormal), _TINY)


@dataclass(frozen=True)
class Rounded:
    """A quantised tensor. Each `block` elements along `axis` share a scale and a zero point."""

    codes: Value
    scale: Value
    zero: Value | None
    axis: int
    block: Dim

    def at(self, index: Shape, mask: Expr = TRUE) -> Expr:
        """Return the dequantised element."""
        number = 0 if self.scale.shape[self.axis] == 1 else index[self.axis] // self.block
        shared = with_item(index, self.axis, number)
        zero: Expr = expr.const(0, DType.float32)
        if self.zero is not None:
            zero = expr.cast(expr.load(self.zero, shared, mask), DType.float32)
        scale = expr.load(self.scale, shared, mask)
        return Quantized(Load(self.codes, index, mask), None, zero, scale).element


def per_channel(
    rewriter: Rewriter,
    weight: Value,
    axis: int,
    dtype: DType,
    scale_type: DType = DType.float32,
    least: Value | None = None,
) -> Rounded:
    """Symmetric, with one scale for all of `axis`. `least` has a lower bound for each scale."""
    axes, length, top = dims.axes(weight.shape), weight.shape[axis], largest(dtype)
    channel = with_item(axes, axis, 0)
    peak = reduce(Op.max, [length], lambda k: abs(expr.load(weight, with_item(axes, axis, k))))
    step = peak / top if least is None else expr.maximum(peak / top, expr.load(least, channel))
    scale = rewriter.store(channel, expr.maximum(step, least_scale(scale_type)), scale_type)
    code = _nearest(expr.load(weight, axes) / expr.load(scale, channel), dtype, None)
    return Rounded(rewriter.store(axes, expr.cast(code, dtype), dtype), scale, None, axis, length)


def in_blocks(
    rewriter: Rewriter,
    weight: Value,
    axis: int,
    size: int,
    dtype: DType,
    scale_type: DType,
    energy: Value | None = None,
) -> Rounded:
    """Give each block of uint4 or float4 values the scale and zero point that lose least.

    Several grids are tried, and the best one's scale is refitted to the values that it gives.
    `energy` runs along `axis`: the relative mean square of the input that each weight multiplies.
    """
    length = weight.shape[axis]
    blocks = dims.axes(with_item(weight.shape, axis, dims.ceildiv(length, size)))

    def load(value: Value, member: Dim) -> Expr:
        at = blocks[axis] * size + member
        index = with_item(blocks, axis, at) if value is weight else (at,)
        return expr.load(value, index, expr.less(at, length))

    def over_block(op: Op, term: Callable[[Dim], Expr]) -> Expr:
        return reduce(op, [size], term)

    def staged(x: Expr) -> Expr:
        return rewriter.staged(blocks, x)

    # The search is on weights whose largest magnitude is 1, so that no square overflows.
    low = staged(expr.minimum(over_block(Op.min, lambda k: load(weight, k)), 0))
    high = staged(expr.maximum(over_block(Op.max, lambda k: load(weight, k)), 0))
    unit = expr.maximum(expr.maximum(high, -low), _TINY)

    def normal(member: Dim) -> Expr:
        return load(weight, member) * (1 / unit)

    usual = staged(over_block(Op.add, lambda k: abs(normal(k))) / size)

    def weighted_sum(term: Callable[[Expr], Expr]) -> Expr:
        """A large weight matters more than its share of the squared error."""

        def weighted(member: Dim) -> Expr:
            own = abs(normal(member)) + usual
            return (own if energy is None else own * load(energy, member)) * term(normal(member))

        return over_block(Op.add, weighted)

    [number] = dims.fresh_indices([_CANDIDATES])
    reach, offset = _grid(low / unit, high / unit, expr.as_expr(number, DType.float32), dtype)

    def squared_error(x: Expr) -> Expr:
        miss = _nearest(x * reach, dtype, offset) - x * reach
        return miss * miss

    error = weighted_sum(squared_error) / (reach * reach)
    errors = rewriter.store([*blocks, number], error, DType.float32)
    least = staged(reduce(Op.min, [_CANDIDATES], lambda n: expr.load(errors, [*blocks, n])))

    def if_best(n: Dim) -> Expr:
        is_best = expr.equal(expr.load(errors, [*blocks, n]), least)
        return expr.select(is_best, expr.as_expr(n, DType.float32), 0)

    best = staged(reduce(Op.max, [_CANDIDATES], if_best))
    best_reach, best_offset = _grid(low / unit, high / unit, best, dtype)

    def steps(x: Expr) -> Expr:
        return _nearest(x * best_reach, dtype, best_offset)

    along = weighted_sum(lambda x: steps(x) * x)
    norm = expr.maximum(weighted_sum(lambda x: steps(x) * steps(x)), _TINY)
    step = expr.maximum(along / norm * unit, least_scale(scale_type))
    scale = rewriter.store(blocks, step, scale_type)
    zeros = None
    if best_offset is not None:
        zeros = rewriter.store(blocks, expr.cast(best_offset, dtype), dtype)

    axes = dims.axes(weight.shape)
    own = with_item(axes, axis, axes[axis] // size)
    zero = None if zeros is None else expr.cast(expr.load(zeros, own), DType.float32)
    code = _nearest(expr.load(weight, axes) / expr.load(scale, own), dtype, zero)
    codes = rewriter.store(axes, expr.cast(code if zero is None else code + zero, dtype), dtype)
    return Rounded(codes, scale, zeros, axis, size)


def _grid(low: Expr, high: Expr, candidate: Expr, dtype: DType) -> tuple[Expr, Expr | None]:
    """Return a candidate's steps per unit, and its zero point."""
    top, share = largest(dtype), candidate / (_CANDIDATES - 1)
    if dtype.is_float:  # The top values are far apart, so it may pay to leave the last unused.
        return (0.6 + 0.6 * share) * top, None
    reach = (top - 1 + 3 * share) / expr.maximum(high - low, 1)
    return reach, expr.clip(expr.apply(Op.rint, (top - (high + low) * reach) / 2), 0, top)


def _nearest(steps: Expr, dtype: DType, zero: Expr | None) -> Expr:
    """Return the nearest quantised value, less the zero point, as a float32."""
    top = largest(dtype)
    if zero is not None:
        return clamped(expr.apply(Op.rint, steps), -zero, top - zero)
    steps = expr.clip(steps, -top, top)
    return expr.cast(steps, dtype) if dtype.is_float else expr.apply(Op.rint, steps)
