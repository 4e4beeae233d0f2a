"""Decoders of Dropout."""

from __future__ import annotations

from planish.frontends.onnx.registry import Context, operator
from planish.ir.dtypes import DType
from planish.ops.builder import Tensor
from planish.ops.checks import only_element
from planish.ops.core import randomness
from planish.ops.core.creation import full


@operator("Dropout")
def dropout_by_attribute(x: Tensor, *, ratio: float = 0.5, node: Context) -> list[Tensor]:
    return [x, full(x.graph, x.shape, DType.bool if node.opset >= 10 else x.dtype, 1)]


@operator("Dropout", since=12)
def dropout(
    x: Tensor,
    ratio: Tensor | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int | None = None,
) -> list[Tensor]:
    graph = x.graph
    training = training_mode is not None and graph.array(training_mode).any()
    if training:
        return list(randomness.dropout(x, 0.5 if ratio is None else only_element(ratio), seed))
    return [x, full(graph, x.shape, DType.bool, 1)]
