"""Tensors that are made from sizes and numbers, and copies. Layout is the caller's business."""

from __future__ import annotations

from collections.abc import Sequence

from planish.frontends.torch.registry import Argument, Call, reads, scalar
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Operand
from planish.ops.builder import Tensor
from planish.ops.core import creation, ordering, randomness
from planish.ops.core.elementwise import broadcast_to, cast


@reads("full.default")
def full(call: Call, shape: Sequence[Dim], fill: Operand, **_: object) -> Tensor:
    return creation.full(call.graph, shape, call.dtype, scalar(fill, call.dtype))


@reads("full_like")
def full_like(call: Call, x: Tensor, fill: Operand, **_: object) -> Tensor:
    return full(call, x.shape, fill)


@reads("scalar_tensor")
def scalar_tensor(call: Call, fill: Operand, **_: object) -> Tensor:
    return full(call, (), fill)


@reads("empty.memory_format", "empty_strided", "empty_permuted")
def empty(call: Call, shape: Sequence[Dim], *_: object, **__: object) -> Tensor:
    return full(call, shape, 0)


@reads("new_empty_strided")
def new_empty(call: Call, _: Tensor, shape: Sequence[Dim], *__: object, **___: object) -> Tensor:
    return full(call, shape, 0)


@reads("arange.start_step")
def arange(call: Call, start: Operand, end: Operand, step: Operand = 1, **_: object) -> Tensor:
    has_floats = any(isinstance(x, float | Expr) for x in (start, end, step))
    wide = DType.float64 if has_floats and call.dtype is not DType.int64 else DType.int64
    return creation.arange(*(call.tensor(x, wide) for x in (start, end, step)))


@reads("prims.iota")
def iota(call: Call, length: Dim, start: Dim, step: Dim, **_: object) -> Tensor:
    return call.graph.map([length], DType.int64, lambda i: start + i * step)


@reads("alias", "clone", "detach", "lift_fresh", "lift_fresh_copy", "_to_copy")
@reads("prims.convert_element_type")
def identity(_: Call, x: Tensor, *__: object, **___: object) -> Tensor:
    return x


@reads("copy.default", "fill.Tensor")
def copy(call: Call, x: Tensor, source: Argument, _non_blocking: bool = False) -> Tensor:
    return broadcast_to(call.tensor(source, call.dtype), x.shape)


# Only an exported program draws these. Under torch.compile, PyTorch's generator does.


@reads("rand.default")
def uniform(call: Call, shape: Sequence[Dim], **_: object) -> Tensor:
    return randomness.uniform(call.graph, shape, call.dtype, 0, 1, None)


@reads("randn.default")
def normal(call: Call, shape: Sequence[Dim], **_: object) -> Tensor:
    return randomness.normal(call.graph, shape, call.dtype, 0, 1, None)


@reads("rand_like.default")
def uniform_like(call: Call, x: Tensor, **_: object) -> Tensor:
    return uniform(call, x.shape)


@reads("randn_like.default")
def normal_like(call: Call, x: Tensor, **_: object) -> Tensor:
    return normal(call, x.shape)


@reads("bernoulli.default", "bernoulli.p")
def bernoulli(call: Call, x: Tensor, p: float | None = None, **_: object) -> Tensor:
    chances = x if p is None else creation.full(call.graph, x.shape, DType.float32, p)
    return cast(randomness.bernoulli(chances, None), x.dtype)


@reads("randperm.default")
def permutation(call: Call, count: Dim, **_: object) -> Tensor:
    return ordering.argsort(randomness.uniform(call.graph, [count], DType.float64, 0, 1, None), 0)


@reads("native_dropout")
def dropout(call: Call, x: Tensor, ratio: float, train: bool | None) -> Sequence[Tensor]:
    if train is False:
        return x, creation.full(call.graph, x.shape, DType.bool, True)
    return randomness.dropout(x, ratio, None)
