"""MurmurHash3, which scikit-learn's feature hashers use."""

from __future__ import annotations

from planish.errors import ModelError
from planish.ir import expr
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.forms import tensor_form
from planish.ops.builder import Tensor
from planish.ops.core.elementwise import pointwise

_WORD = DType.uint32


def murmur3(x: Tensor, seed: int) -> Tensor:
    """Return the 32-bit hash of each number's bytes, or of each string's UTF-8."""
    if x.dtype is DType.string:
        return x.graph.call("hash_strings", [x], tensor_form(_WORD, x.shape), seed=seed)[0]
    if x.dtype.bits < 32:
        raise ModelError(f"cannot hash {x.dtype}")

    def element(number: Expr) -> Expr:
        bits, state = expr.bitcast(number, DType[f"uint{x.dtype.bits}"]), expr.as_expr(seed, _WORD)
        for shift in range(0, x.dtype.bits, 32):
            block = _rotated(expr.cast(bits >> shift, _WORD) * 0xCC9E2D51, 15) * 0x1B873593
            state = _rotated(state ^ block, 13) * 5 + 0xE6546B64
        state ^= x.dtype.itemsize
        state = (state ^ (state >> 16)) * 0x85EBCA6B
        state = (state ^ (state >> 13)) * 0xC2B2AE35
        return state ^ (state >> 16)

    return pointwise(element, x, dtype=_WORD)


def _rotated(x: Expr, count: int) -> Expr:
    return (x << count) | (x >> (32 - count))
