"""Decoders of pooling."""

from __future__ import annotations

from typing import Any

from planish.frontends.onnx.registry import Context, operator
from planish.frontends.onnx.windows import windows_of
from planish.ir import dims, row_major
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import one_of
from planish.ops.core import reduction
from planish.ops.core.linear import Window
from planish.ops.nn import pooling


@operator("MaxPool")
def max_pool(x: Tensor, *, storage_order: int = 0, node: Context, **window: Any) -> list[Tensor]:
    one_of("storage_order", storage_order, 0, 1)
    windows = windows_of(x, **window)
    largest = pooling.pool(Op.max, x, windows)
    if not any(node.outputs[1:]):
        return [largest]
    within = pooling.max_pool_indices(x, largest, windows, column_major=bool(storage_order))
    area = dims.product(x.shape[2:])
    indices = x.graph.map(
        within.shape,
        within.dtype,
        lambda *i: within[i] + row_major.flatten(i[:2], x.shape[:2]) * area,
    )
    return [largest, indices]


@operator("AveragePool")
def average_pool(x: Tensor, *, count_include_pad: int = 0, **window: Any) -> Tensor:
    return pooling.average_pool(x, windows_of(x, **window), count_padding=bool(count_include_pad))


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return reduction.mean(x, range(2, x.rank))


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return reduction.reduce(Op.max, x, range(2, x.rank))


@operator("LpPool")
def lp_pool(x: Tensor, *, p: float = 2, **window: Any) -> Tensor:
    return pooling.lp_pool(x, windows_of(x, **window), p)


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    return reduction.norm(x, range(2, x.rank), p=p)


@operator("MaxUnpool")
def max_unpool(x: Tensor, indices: Tensor, shape: Tensor | None = None, **window: Any) -> Tensor:
    spread = map(Window.spread, windows_of(x, **window), x.shape[2:])
    sizes = [*x.shape[:2], *spread] if shape is None else x.graph.sizes(shape)
    return pooling.max_unpool(x, indices, sizes)
