"""Builds exact integer matmuls and convolutions of quantised tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from planish.errors import ModelError
from planish.ir import expr
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ops.builder import Tensor
from planish.ops.core import linear
from planish.ops.core.elementwise import broadcast_to, cast, pointwise
from planish.ops.quant.quantization import to_codes, to_steps


@dataclass(frozen=True)
class Codes:
    """Integers, and the zero point to take from them, which broadcasts to their shape."""

    tensor: Tensor
    zero: Tensor | None = None

    def __post_init__(self) -> None:
        if not self.tensor.dtype.is_integer:
            raise ModelError(f"codes must be integers, not {self.tensor.dtype}")
        if self.zero is not None and self.zero.dtype is not self.tensor.dtype:
            raise ModelError(f"a {self.zero.dtype} zero point for {self.tensor.dtype} codes")

    @property
    def steps(self) -> Tensor:
        return to_steps(self.tensor, self.zero, DType.int32)


def matmul(a: Codes, b: Codes) -> Tensor:
    """As NumPy's, in int32."""
    return linear.matmul(a.steps, b.steps)


def conv(x: Codes, weight: Codes, windows: Sequence[linear.Window], groups: int = 1) -> Tensor:
    """As `linear.conv`, in int32. Padding stands for zero, whatever the zero point."""
    return linear.conv(x.steps, weight.steps, windows, groups)


def rescale(sums: Tensor, *scales: Tensor, dtype: DType = DType.float32) -> Tensor:
    """Return the floats that a matmul's sums stand for, given its operands' scales."""
    step, *others = (cast(scale, DType.float32) for scale in scales)
    for other in others:
        step = pointwise(lambda a, b: a * b, step, other)
    return pointwise(
        lambda total, size: expr.cast(total, DType.float32) * size,
        sums,
        broadcast_to(step, sums.shape),
        dtype=dtype,
    )


def requantize(sums: Tensor, scales: Sequence[Tensor], scale: Tensor, zero: Tensor) -> Tensor:
    """Return a matmul's sums as codes. `scales` are its operands', and the others the result's."""

    def ratio(result: Expr, first: Expr, *others: Expr) -> Expr:
        for other in others:
            first *= other
        return first / result

    step = pointwise(ratio, *(cast(each, DType.float32) for each in (scale, *scales)))
    return to_codes(rescale(sums, step), broadcast_to(zero, sums.shape), zero.dtype)
