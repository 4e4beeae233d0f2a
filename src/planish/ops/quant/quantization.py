"""Linear quantisation: a quantised value, or code, stands for `(code - zero) * scale`.

A scale and its zero point serve the whole tensor (one element), each index of `axis` (a vector),
or each `block_size` indices of `axis` (the tensor's rank; the last block may be short).
"""

from __future__ import annotations

from planish.errors import ModelError
from planish.ir import dims, expr
from planish.ir.dims import Shape, with_item
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.numerics.ranges import clamped
from planish.ops.builder import Tensor
from planish.ops.checks import axis_of, float_dtype
from planish.ops.core.elementwise import broadcast_to, cast, pointwise
from planish.ops.core.reduction import reduce
from planish.ops.core.special import round_half_away
from planish.ops.core.views import reshape
from planish.ops.quant.rounding import saturated


def spread(parameter: Tensor, shape: Shape, axis: int, block_size: int = 0) -> Tensor:
    """Return a scale or a zero point in a form that broadcasts to `shape`."""
    graph = parameter.graph
    if block_size < 0:
        raise ModelError(f"block_size must not be negative, but is {block_size}")
    if parameter.size == 1 and not (block_size and parameter.rank == len(shape) > 0):
        return reshape(parameter, ())
    axis = axis_of(axis, len(shape))
    if block_size:
        blocks = with_item(shape, axis, dims.ceildiv(shape[axis], block_size))
        sizes = map(expr.equal, parameter.shape, blocks)
        fits = expr.all_of([*sizes]) if parameter.rank == len(shape) else expr.FALSE
        message = "blocks of {} need scales and zero points of shape {}, not {}"
        graph.require(fits, message, block_size, blocks, parameter.shape)
        return graph.map(
            shape,
            parameter.dtype,
            lambda *index: parameter[with_item(index, axis, index[axis] // block_size)],
        )
    if parameter.rank != 1:
        raise ModelError(f"a scale or zero point of shape {list(parameter.shape)} needs block_size")
    along = broadcast_to(parameter, [shape[axis]])
    return reshape(along, with_item((1,) * len(shape), axis, shape[axis]))


def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    dtype: DType,
    *,
    axis: int = 1,
    block_size: int = 0,
    saturate: bool = True,
    precision: DType | None = None,
) -> Tensor:
    """Divide in `precision`, by default the scale's. Only float8 can choose not to saturate."""
    if zero is not None and zero.dtype is not dtype:
        raise ModelError(f"a zero point of type {zero.dtype} for codes of type {dtype}")
    precision = precision or _arithmetic_type(scale.dtype)
    x, scale = cast(x, precision), cast(scale, precision)
    steps = pointwise(
        lambda a, b: expr.cast(a / b, precision), x, spread(scale, x.shape, axis, block_size)
    )
    offset = None if zero is None else spread(zero, x.shape, axis, block_size)
    return to_codes(steps, offset, dtype, saturate=saturate)


def to_codes(steps: Tensor, zero: Tensor | None, dtype: DType, *, saturate: bool = True) -> Tensor:
    """Round a count of steps, and only then add the zero point, which would move the ties."""

    def code(count: Expr, offset: Expr | None = None) -> Expr:
        if dtype.is_integer:
            return _integer_code(count, expr.const(0, dtype) if offset is None else offset, dtype)
        if offset is not None:
            count += expr.cast(offset, count.dtype)
        return saturated(count, dtype) if saturate else expr.cast(count, dtype)

    return pointwise(code, steps, *([] if zero is None else [zero]), dtype=dtype)


def _integer_code(count: Expr, offset: Expr, dtype: DType) -> Expr:
    """NaN gets the lowest code."""
    is_wide = dtype.bits > 16
    count = expr.cast(count, DType.float64) if is_wide else count
    low, high = (limit - expr.cast(offset, count.dtype) for limit in dtype.limits)
    whole = DType.int64 if is_wide else DType.int32
    steps = expr.cast(expr.apply(Op.rint, clamped(count, low, high)), whole)
    return expr.cast(steps + expr.cast(offset, whole), dtype)


def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    dtype: DType | None = None,
) -> Tensor:
    """The result has the scale's type, unless `dtype` says otherwise."""
    dtype = dtype or _arithmetic_type(scale.dtype)
    offset = None if zero is None else spread(zero, x.shape, axis, block_size)
    return pointwise(
        lambda steps, step: steps * expr.cast(step, dtype.compute),
        to_steps(x, offset, dtype.compute),
        spread(scale, x.shape, axis, block_size),
        dtype=dtype,
    )


def to_steps(codes: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """Return `codes - zero` as `dtype`, with nothing wrapped on the way."""
    if zero is None:
        return cast(codes, dtype)
    wide = DType.int64 if codes.dtype.is_integer and codes.dtype.bits > 16 else dtype
    return pointwise(
        lambda code, offset: expr.cast(expr.cast(code, wide) - expr.cast(offset, wide), dtype),
        codes,
        broadcast_to(zero, codes.shape),
        dtype=dtype,
    )


def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return uint8 codes, and the scale and zero point with which they span `x` and zero."""
    dtype, axes = DType.uint8, range(x.rank)
    float_dtype(x)
    low = reduce(Op.min, x, axes, keep=False, after=lambda least: expr.minimum(least, 0))
    high = reduce(Op.max, x, axes, keep=False, after=lambda most: expr.maximum(most, 0))
    scale = pointwise(
        lambda a, b: expr.select(expr.equal(a, b), 1, (b - a) / dtype.limits[1]), low, high
    )
    zero = to_codes(pointwise(lambda a, step: -a / step, low, scale), None, dtype)
    return quantize(x, scale, zero, dtype), scale, zero


def _arithmetic_type(scale: DType) -> DType:
    """Some scales are of a type in which nothing is computed."""
    if scale.is_integer:
        return DType.float64
    return scale if scale.bits >= 16 else DType.float32


def fake_quantize(x: Tensor, low: Tensor, high: Tensor, first: int, last: int) -> Tensor:
    """Round to the grid of the codes `first` to `last`, moved from [low, high] to have 0 on it."""

    def element(a: Expr, least: Expr, most: Expr) -> Expr:
        step = (most - least) / (last - first)
        zero = round_half_away(expr.clip(first - least / step, first, last))
        start, end = (first - zero) * step, (last - zero) * step
        steps = (expr.clip(a, start, end) - start) * ((last - first) / (most - least))
        rounded = (expr.apply(Op.floor, steps + 0.5) + (first - zero)) * step
        return expr.select(expr.equal(least, 0) & expr.equal(most, 0), 0, rounded)

    return pointwise(element, x, low, high, dtype=float_dtype(x, low, high))
