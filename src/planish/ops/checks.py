"""Validation that many builders share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from planish.errors import ModelError
from planish.ir import expr
from planish.ir.dims import Dim, Shape
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ops.builder import Builder, Tensor

T = TypeVar("T")


def choice(what: str, name: object, choices: Mapping[Any, T]) -> T:
    if name not in choices:
        raise ModelError(f"{what} {name!r} is not supported; it may be one of {list(choices)}")
    return choices[name]


def one_of(what: str, name: object, *names: object) -> None:
    choice(what, name, dict.fromkeys(names))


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


def same_shape(graph: Builder, a: Sequence[Dim], b: Sequence[Dim], what: str) -> None:
    equal = expr.all_of([*map(expr.equal, a, b)]) if len(a) == len(b) else expr.FALSE
    graph.require(equal, what + " must be equal, but are {} and {}", tuple(a), tuple(b))


def as_shape(graph: Builder, sizes: Sequence[Dim]) -> Shape:
    """Require that no size is negative."""
    valid = expr.all_of([expr.at_most(0, size) for size in sizes])
    graph.require(valid, "{} is not a shape", tuple(sizes))
    return tuple(map(graph.clamp_size, sizes))


def require_rank(x: Tensor, least: int, most: int | None = None) -> None:
    if x.rank < least or (most is not None and x.rank > most):
        wanted = least if most == least else f"{least} to {most}" if most else f"{least} or more"
        raise ModelError(f"a tensor of shape {list(x.shape)} must have rank {wanted}")


def only_element(x: Tensor) -> Expr:
    """Load the element of a tensor that stands for a scalar."""
    x.graph.require(expr.equal(x.size, 1), "a tensor of shape {} is not a scalar", x.shape)
    return x[(0,) * x.rank]


def only_size(x: Tensor) -> Dim:
    """Return an integer tensor that stands for a scalar as a dim."""
    only_element(x)
    return x.graph.sizes(x)[0]


def simpler(a: Dim, b: Dim) -> Dim:
    return min(a, b, key=lambda dim: (not isinstance(dim, int), len(str(dim)), str(dim)))
