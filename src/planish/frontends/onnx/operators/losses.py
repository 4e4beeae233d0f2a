"""Decoders of losses."""

from __future__ import annotations

from typing import Any

from planish.frontends.onnx.registry import operator
from planish.ops.builder import Tensor
from planish.ops.core.reduction import softmax
from planish.ops.nn import losses


@operator("NegativeLogLikelihoodLoss", since=12)
def negative_log_likelihood(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    return losses.negative_log_likelihood(scores, labels, weights, ignore_index, reduction)


@operator("SoftmaxCrossEntropyLoss", since=12)
def cross_entropy(
    scores: Tensor, labels: Tensor, weights: Tensor | None = None, **attributes: Any
) -> list[Tensor]:
    logarithms = softmax(scores, [1], log=True)
    return [negative_log_likelihood(logarithms, labels, weights, **attributes), logarithms]
