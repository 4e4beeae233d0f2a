"""Matmuls of every kind, and the linear algebra that is made of them."""

from __future__ import annotations

import string
from collections.abc import Sequence

from planish.errors import ModelError
from planish.frontends.torch.registry import Call, reads
from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ir.dtypes import FLOAT8, DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.core import linear, triangular, views
from planish.ops.core.einsum import einsum
from planish.ops.core.elementwise import apply, cast
from planish.ops.core.elimination import determinant
from planish.ops.nn.grouped_matmul import grouped_matmul

_SCALE_BLOCK = 128


@reads("mm.default", "bmm.default", "mv", "dot")
def matmul(_: Call, a: Tensor, b: Tensor) -> Tensor:
    return linear.matmul(a, b)


@reads("_int_mm")
def integer_matmul(_: Call, a: Tensor, b: Tensor) -> Tensor:
    return linear.matmul(cast(a, DType.int32), cast(b, DType.int32))


@reads("addmm.default", "baddbmm.default")
def add_matmul(
    _: Call, c: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1
) -> Tensor:
    if not a.dtype.is_float:
        alpha, beta = int(alpha), int(beta)
    return linear.gemm(a, b, c, alpha, beta)


@reads("addbmm.default")
def add_matmuls(
    call: Call, c: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1
) -> Tensor:
    rows = views.flatten(views.transpose(a, [1, 0, 2]), 1)
    return add_matmul(call, c, rows, views.flatten(b, 2), beta, alpha)


@reads("_trilinear")
def trilinear(
    _: Call,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    not_in_a: Sequence[int],
    not_in_b: Sequence[int],
    not_in_c: Sequence[int],
    summed: Sequence[int],
    _unrolled: int = 1,
) -> Tensor:
    """What `nn.Bilinear` calls."""
    labels = string.ascii_letters[: a.rank + len(not_in_a)]
    *operands, result = (
        "".join(label for label in labels if label not in [labels[axis] for axis in absent])
        for absent in (not_in_a, not_in_b, not_in_c, summed)
    )
    return einsum(f"{','.join(operands)}->{result}", [a, b, c])


@reads("_linalg_det.default")
def determinant_of(_: Call, x: Tensor) -> list[Tensor]:
    return [determinant(x)]


@reads("linalg_solve_triangular.default")
def solve_triangular(
    _: Call, a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if not left:
        a, b, upper = views.move_axis(a, -1, -2), views.move_axis(b, -1, -2), not upper
    x = triangular.solve_triangular(a, b, upper=upper, unit_diagonal=unitriangular)
    return x if left else views.move_axis(x, -1, -2)


@reads("_grouped_mm.default", "transformers.grouped_mm_fallback")
def grouped(
    _: Call,
    x: Tensor,
    weights: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: object = None,
) -> Tensor:
    if weights.rank != 3 or x.rank != (2 if offs else 3) or bias:
        raise ModelError("only groups of rows, each with a matrix and no bias, are supported")
    return grouped_matmul(x, weights, offs) if offs else linear.matmul(x, weights)


@reads("_scaled_mm.default")
def scaled_matmul(
    call: Call,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: object = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """Sums are always float32. PyTorch applies `scale_result` only to a float8 result."""
    if scale_result and call.dtype in FLOAT8:
        raise ModelError("a scale for the result is not supported")
    result = linear.matmul(_dequantized(a, scale_a), _dequantized(b, scale_b))
    return (
        apply(Op.add, result, cast(views.reshape(bias, [bias.size]), DType.float32))
        if bias
        else result
    )


def _dequantized(x: Tensor, scales: Tensor) -> Tensor:
    """Along each axis, a scale serves all the elements, one of them, or a block."""
    if scales.dtype is not DType.float32 or (scales.size != 1 and scales.rank != 2):
        raise ModelError("only float32 scales for a tensor, its rows or its blocks are supported")
    scales = views.reshape(scales, [1, 1]) if scales.size == 1 else scales

    def place(i: Dim, size: Dim, count: Dim) -> Dim:
        if count == 1:
            return 0
        for block in (1, _SCALE_BLOCK):
            if x.graph.decide(expr.equal(dims.ceildiv(size, block), count), likely=True):
                return dims.floordiv(i, block)
        raise ModelError(f"scales of shape {list(scales.shape)} do not suit {list(x.shape)}")

    def element(*index: Dim) -> Expr:
        return x[index] * scales[[*map(place, index, x.shape, scales.shape)]]

    return x.graph.map(x.shape, DType.float32, element)
