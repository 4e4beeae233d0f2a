"""Helpers for the predictors of ai.onnx.ml: input rows, post-transforms and labels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from planish.errors import ModelError
from planish.ir.dtypes import Array, DType
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import choice, require_rank, same_size
from planish.ops.classical import estimators, lookup
from planish.ops.core import ordering, reduction, views
from planish.ops.core.elementwise import cast, pointwise
from planish.ops.nn import activations

ML = "ai.onnx.ml"

TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": partial(reduction.softmax, axes=[-1]),
    "LOGISTIC": partial(pointwise, activations.sigmoid),
    "SOFTMAX_ZERO": estimators.softmax_of_nonzero,
    "PROBIT": partial(pointwise, estimators.probit),
}
"""In the order of their numbers."""


def rows_of(x: Tensor, dtype: DType = DType.float32) -> Tensor:
    """A vector is one row."""
    require_rank(x, 1, 2)
    return cast(x if x.rank == 2 else views.unsqueeze(x, [0]), dtype)


def transformed(scores: Tensor, name: str) -> Tensor:
    return choice("post_transform", name, TRANSFORMS)(scores)


def either(integers: Sequence[int], texts: Sequence[str]) -> Array:
    """Return whichever of two attributes is given."""
    if bool(integers) == bool(texts):
        raise ModelError("it must have either integers or strings as its labels")
    return np.array(integers, np.int64) if integers else np.array(texts, object)


def best_label(scores: Tensor, labels: Array) -> Tensor:
    same_size(scores.graph, scores.shape[1], len(labels), "the counts of scores and labels")
    return lookup.take(labels, ordering.arg_extreme(Op.max, scores, 1, keep=False))
