"""Exact matrix products and convolutions of quantised tensors.

Whole numbers add up exactly in float32 until they pass 2**24. So a long sum is cut into chunks
that cannot, each is a float product with its tuned schedule, and the chunks are added as integers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from planish.errors import ModelError
from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Const, Expr
from planish.ir.scalar import Op
from planish.ops import linear
from planish.ops.builder import Tensor
from planish.ops.checks import same_size
from planish.ops.elementwise import broadcast_to, cast, pointwise
from planish.ops.quantization import to_codes, to_steps
from planish.ops.reduction import reduce
from planish.ops.views import reshape, squeeze, transpose, unsqueeze, with_item

_EXACT_IN_FLOAT32 = 1 << 24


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

    def steps(self, dtype: DType) -> Tensor:
        return to_steps(self.tensor, self.zero, dtype)

    @property
    def reach(self) -> int:
        """A bound on the magnitude of the steps."""
        low, high = self.tensor.dtype.limits
        elements = (expr.const(0, DType.int64),) if self.zero is None else self.zero.elements
        zeros = [int(x.value) for x in elements or () if isinstance(x, Const)]
        if not zeros or len(zeros) != len(elements or ()):
            return high - low
        return max(high - min(zeros), max(zeros) - low)


def matmul(a: Codes, b: Codes) -> Tensor:
    """As NumPy's, in int32."""
    longest = _EXACT_IN_FLOAT32 // (a.reach * b.reach)
    if not longest:
        return linear.matmul(a.steps(DType.int32), b.steps(DType.int32))
    return _chunked_matmul(a.steps(DType.float32), b.steps(DType.float32), longest)


def _chunked_matmul(a: Tensor, b: Tensor, longest: int) -> Tensor:
    if a.rank == 0 or b.rank == 0 or dims.at_most(a.shape[-1], longest):
        return cast(linear.matmul(a, b), DType.int32)
    if a.rank == 1:
        product = _chunked_matmul(unsqueeze(a, [0]), b, longest)
        return squeeze(product, [-2 if b.rank > 1 else -1])
    if b.rank == 1:
        return squeeze(_chunked_matmul(a, unsqueeze(b, [1]), longest), [-1])
    depth = same_size(a.graph, a.shape[-1], b.shape[-2], "the inner sizes of a matrix product")
    left = _swapped(_chunks(a, a.rank - 1, depth, longest), a.rank - 2)
    return _total(linear.matmul(left, _chunks(b, b.rank - 2, depth, longest)), -3)


def conv(x: Codes, weight: Codes, windows: Sequence[linear.Window], groups: int = 1) -> Tensor:
    """As `linear.conv`, in int32. Padding stands for zero, whatever the zero point."""
    taps = dims.product(weight.tensor.shape[2:])
    longest = 0
    if isinstance(taps, int) and isinstance(weight.tensor.shape[1], int) and taps:
        longest = _EXACT_IN_FLOAT32 // (x.reach * weight.reach * taps)
    dtype = DType.float32 if longest else DType.int32
    image, filters = x.steps(dtype), weight.steps(dtype)
    whole = linear.conv(image, filters, windows, groups, exact=True)
    count, depth, *window = filters.shape
    if not longest or dims.at_most(depth, longest):
        return cast(whole, DType.int32)
    # Each chunk of each group's channels becomes a group.
    batch, _, *spatial = image.shape
    image = _chunks(reshape(image, (batch, groups, depth, *spatial)), 2, depth, longest)
    filters = reshape(filters, (groups, count // groups, depth, *window))
    filters = _swapped(_chunks(filters, 2, depth, longest), 1)
    chunks, length = map(image.graph.static, image.shape[2:4])
    sums = linear.conv(
        reshape(image, (batch, groups * chunks * length, *spatial)),
        reshape(filters, (chunks * count, length, *window)),
        windows,
        groups * chunks,
        exact=True,
    )
    sums = reshape(sums, (batch, groups, chunks, count // groups, *whole.shape[2:]))
    return reshape(_total(sums, 2), whole.shape)


def _chunks(x: Tensor, axis: int, size: Dim, longest: int) -> Tensor:
    """Split an axis in two: which chunk, and where in it. The last is filled with zeros."""
    count = dims.ceildiv(size, longest)
    length = dims.ceildiv(size, count)

    def element(*index: Dim) -> Expr:
        at = index[axis] * length + index[axis + 1]
        return x.padded(with_item((*index[:axis], *index[axis + 1 :]), axis, at))

    return x.graph.map((*x.shape[:axis], count, length, *x.shape[axis + 1 :]), x.dtype, element)


def _swapped(x: Tensor, axis: int) -> Tensor:
    """Exchange an axis with the next."""
    return transpose(x, [*range(axis), axis + 1, axis, *range(axis + 2, x.rank)])


def _total(sums: Tensor, axis: int) -> Tensor:
    return reduce(Op.add, cast(sums, DType.int32), [axis], keep=False)


def rescale(sums: Tensor, *scales: Tensor, dtype: DType = DType.float32) -> Tensor:
    """Return the floats that a product's sums stand for, given its operands' scales."""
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
    """Return a product's sums as codes. `scales` are its operands', and the others the result's."""

    def ratio(result: Expr, first: Expr, *others: Expr) -> Expr:
        for other in others:
            first *= other
        return first / result

    step = pointwise(ratio, *(cast(each, DType.float32) for each in (scale, *scales)))
    return to_codes(rescale(sums, step), broadcast_to(zero, sums.shape), zero.dtype)
