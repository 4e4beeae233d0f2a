"""Unpacks quantised values that are stored several to a byte."""

from __future__ import annotations

from collections.abc import Sequence

from planish.errors import ModelError
from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ops.builder import Tensor
from planish.ops.checks import one_of, require_rank

_TWELFTHS = (0, 0.0625, 8, 12, 4, 6, 2, 3)
FLOAT4 = tuple(sign * level / 12 for sign in (1, -1) for level in _TWELFTHS)
"""What each code of bitsandbytes' FP4 stands for, as a share of its block's peak."""

NORMAL_FLOAT4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
"""The same for NF4, whose levels are quantiles of the normal distribution."""


def unpack(x: Tensor, bits: int, count: Dim | None = None, *, high_first: bool = False) -> Tensor:
    """Return the first `count` codes along the last axis, in the narrowest unsigned type."""
    one_of("a code width of", bits, 1, 2, 4, 8)
    require_rank(x, 1)
    if x.dtype is not DType.uint8:
        raise ModelError(f"packed codes must be uint8, not {x.dtype}")
    per_byte = 8 // bits
    held = x.shape[-1] * per_byte
    count = held if count is None else count
    x.graph.require(expr.at_most(count, held), "{} codes are needed, but {} are given", count, held)

    def element(*index: Dim) -> Expr:
        place = dims.mod(index[-1], per_byte)
        byte = x[*index[:-1], dims.floordiv(index[-1], per_byte)]
        return (byte >> (per_byte - 1 - place if high_first else place) * bits) & ((1 << bits) - 1)

    return x.graph.map((*x.shape[:-1], count), DType[f"uint{max(bits, 2)}"], element)


def look_up(levels: Sequence[float], codes: Tensor) -> Tensor:
    """Return the level of each code. There is one for every code that their type has."""
    table = codes.graph.constant(levels, DType.float32)
    return codes.graph.map(
        codes.shape, table.dtype, lambda *i: table[expr.computed(codes[i], len(levels))]
    )
