"""Counter-based random tensors: each element is a hash of a key and of its position."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

from planish.errors import ModelError
from planish.ir import expr, reductions, row_major
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Operand
from planish.ir.forms import tensor_form
from planish.ir.scalar import Op
from planish.ops.builder import Builder, Tensor
from planish.ops.checks import as_shape, float_dtype, require_rank
from planish.ops.core.elementwise import cast, pointwise
from planish.ops.core.reduction import softmax
from planish.ops.core.scans import cumulative

_GOLDEN = 0x9E3779B97F4A7C15


def split_mix(state: Expr, count: Dim) -> Expr:
    """Return output number `count` of the SplitMix64 generator that starts in this state."""
    bits = state + expr.as_expr(count + 1, DType.uint64) * _GOLDEN
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def _key(graph: Builder, seed: float | None) -> Tensor:
    """With a seed, every call has the same keys: one for each trip of the loops around."""
    if seed is None:
        return graph.call("fresh_key", [], tensor_form(DType.uint64, ()))[0]
    key = expr.as_expr(int.from_bytes(struct.pack("<d", seed), "little"), DType.uint64)
    key = split_mix(key, 0)
    for trip in graph.trips:
        key = split_mix(key, trip)
    return graph.map((), DType.uint64, lambda: key)


def _shares(graph: Builder, shape: Sequence[Dim], dtype: DType, seed: float | None) -> Tensor:
    """Return numbers that are uniform in [0, 1), in the compute type."""
    if not dtype.is_float:
        raise ModelError(f"random numbers must be floating-point, not {dtype}")
    shape, key = as_shape(graph, shape), _key(graph, seed)
    digits, whole = (53, DType.int64) if dtype is DType.float64 else (24, DType.int32)

    def element(*index: Dim) -> Expr:
        bits = split_mix(key[()], row_major.flatten(index, shape)) >> (64 - digits)
        return expr.cast(expr.cast(bits, whole), dtype.compute) * 2.0**-digits

    return graph.map(shape, dtype.compute, element)


def uniform(
    graph: Builder, shape: Sequence[Dim], dtype: DType, low: float, high: float, seed: float | None
) -> Tensor:
    shares = _shares(graph, shape, dtype, seed)
    return pointwise(lambda share: share * (high - low) + low, shares, dtype=dtype)


def normal(
    graph: Builder,
    shape: Sequence[Dim],
    dtype: DType,
    mean: float,
    deviation: float,
    seed: float | None,
) -> Tensor:
    """By the transform of Box and Muller."""
    shares = _shares(graph, (2, *shape), dtype, seed)

    def element(*index: Dim) -> Expr:
        radius = expr.apply(Op.sqrt, expr.apply(Op.log, 1 - shares[0, *index]) * -2)
        return radius * expr.apply(Op.cos, shares[1, *index] * math.tau) * deviation + mean

    return graph.map(shares.shape[1:], dtype, element)


def bernoulli(chances: Tensor, seed: float | None) -> Tensor:
    shares = _shares(chances.graph, chances.shape, chances.dtype, seed)
    return pointwise(expr.less, shares, chances, dtype=DType.bool)


def multinomial(logits: Tensor, count: Dim, dtype: DType, seed: float | None) -> Tensor:
    """Draw `count` classes for each row of [batch, classes], with replacement."""
    require_rank(logits, 2, 2)
    graph, (batch, classes) = logits.graph, logits.shape
    graph.require(expr.less(0, classes), "there are no classes to draw from")
    wide = cast(logits, float_dtype(logits).compute)
    bounds = cumulative(Op.add, softmax(wide, [1]), 1)
    shares = _shares(graph, (batch, count), wide.dtype, seed)

    def element(row: Dim, draw: Dim) -> Expr:
        point = shares[row, draw] * bounds[row, classes - 1]
        return reductions.reduce(
            Op.add, [classes - 1], lambda at: expr.cast(bounds[row, at] <= point, dtype)
        )

    return graph.map(shares.shape, dtype, element)


def dropout(x: Tensor, ratio: Operand, seed: float | None) -> tuple[Tensor, Tensor]:
    """Return `x` with a share of it zeroed and the rest scaled up, and which elements are kept."""
    shares = _shares(x.graph, x.shape, x.dtype, seed)
    ratio = expr.cast(expr.as_expr(ratio, x.dtype), shares.dtype)
    kept = pointwise(lambda share: share >= ratio, shares, dtype=DType.bool)
    scale = 1 / (1 - ratio)
    return pointwise(lambda a, keep: expr.select(keep, a * scale, 0), x, kept, dtype=x.dtype), kept
