"""Matrix products and convolutions."""

from __future__ import annotations

from typing import Any

from planish.frontends.onnx.registry import operator
from planish.frontends.onnx.windows import windows_of
from planish.ops import linear, views
from planish.ops.builder import Tensor
from planish.ops.checks import require_rank

operator("MatMul")(linear.matmul)


@operator("Gemm", since=7)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    require_rank(b, 2, 2)
    if transA and a.rank > 1:
        a = views.transpose(a, [*range(a.rank - 2), -1, -2])
    return linear.gemm(a, views.transpose(b, [1, 0]) if transB else b, c, alpha, beta)


@operator("Conv")
def conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **window: Any
) -> Tensor:
    return linear.add_bias(linear.conv(x, weight, windows_of(x, weight, **window), group), bias)
