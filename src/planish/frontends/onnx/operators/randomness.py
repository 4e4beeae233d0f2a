"""Decoders of the random operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from planish.frontends.onnx.registry import Context, operator
from planish.frontends.onnx.tensors import FLOAT, INT32, dtype_of, element_type_of
from planish.ir.dims import Dim
from planish.ops.builder import Tensor
from planish.ops.core import randomness
from planish.ops.core.elementwise import cast


@operator("RandomUniform")
def uniform(
    *,
    shape: Sequence[Dim],
    dtype: int = FLOAT,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
    node: Context,
) -> Tensor:
    return randomness.uniform(node.graph, shape, dtype_of(dtype), low, high, seed)


@operator("RandomNormal")
def normal(
    *,
    shape: Sequence[Dim],
    dtype: int = FLOAT,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
    node: Context,
) -> Tensor:
    return randomness.normal(node.graph, shape, dtype_of(dtype), mean, scale, seed)


def _like(
    draw: Callable[..., Tensor], x: Tensor, *, dtype: int = 0, node: Context, **others: Any
) -> Tensor:
    return draw(shape=x.shape, dtype=dtype or element_type_of(x.dtype), node=node, **others)


operator("RandomUniformLike")(partial(_like, uniform))
operator("RandomNormalLike")(partial(_like, normal))


@operator("Bernoulli", since=15)
def bernoulli(x: Tensor, *, dtype: int = 0, seed: float | None = None) -> Tensor:
    return cast(randomness.bernoulli(x, seed), dtype_of(dtype) if dtype else x.dtype)


@operator("Multinomial")
def multinomial(
    x: Tensor, *, dtype: int = INT32, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    return randomness.multinomial(x, sample_size, dtype_of(dtype), seed)
