"""Validation that many builders share."""

from __future__ import annotations

from collections.abc import Iterable

from planish.errors import ModelError
from planish.ir import expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ops.builder import Builder, Tensor


def axis_of(axis: int, rank: int) -> int:
    """Return an axis that may count from the end as one that counts from the start."""
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_of(axes: Iterable[int], rank: int) -> list[int]:
    result = [axis_of(axis, rank) for axis in axes]
    if len(set(result)) < len(result):
        raise ModelError(f"axes {result} name one axis twice")
    return result


def common_dtype(*tensors: Tensor) -> DType:
    dtypes = list(dict.fromkeys(tensor.dtype for tensor in tensors))
    if len(dtypes) != 1:
        raise ModelError(f"operands must have one type, not {dtypes}")
    return dtypes[0]


def float_dtype(*tensors: Tensor) -> DType:
    dtype = common_dtype(*tensors)
    if not dtype.is_float:
        raise ModelError(f"operands must be floating-point, not {dtype}")
    return dtype


def same_size(graph: Builder, a: Dim, b: Dim, what: str) -> Dim:
    """Require two sizes to be equal, and return the one with the simpler spelling."""
    graph.require(expr.equal(a, b), what + " must be equal, but are {} and {}", a, b)
    return simpler(a, b)


def simpler(a: Dim, b: Dim) -> Dim:
    return min(a, b, key=lambda dim: (not isinstance(dim, int), len(str(dim)), str(dim)))
