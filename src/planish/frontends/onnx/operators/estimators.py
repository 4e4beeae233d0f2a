"""Decoders of the linear models and support vector machines of ai.onnx.ml."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from planish.errors import ModelError
from planish.frontends.onnx.registry import operator
from planish.frontends.onnx.scores import ML, best_label, either, rows_of, transformed
from planish.ir import expr
from planish.ir.dtypes import Array
from planish.ops.builder import Tensor
from planish.ops.classical import estimators
from planish.ops.core.elementwise import pointwise


def _matrix(values: Sequence[float], rows: int) -> Array:
    if rows < 1 or len(values) % rows:
        raise ModelError(f"{len(values)} numbers do not make {rows} rows")
    return np.array(values, np.float32).reshape(rows, -1)


@operator("LinearRegressor", domain=ML)
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Tensor:
    scores = estimators.affine(rows_of(x), _matrix(coefficients, targets), intercepts)
    return transformed(scores, post_transform)


@operator("LinearClassifier", domain=ML)
def linear_classifier(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    intercepts: Sequence[float] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Tensor]:
    labels = either(classlabels_ints, classlabels_strings)
    rows = _matrix(coefficients, len(intercepts) or len(labels))
    scores = estimators.affine(rows_of(x), rows, intercepts)
    if len(rows) == 1 and len(labels) == 2:
        scores = estimators.two_sided(scores, total=0)
    return [best_label(scores, labels), transformed(scores, post_transform)]


@operator("SVMRegressor", domain=ML)
def svm_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Sequence[float] = (),
) -> Tensor:
    x = rows_of(x)
    if n_supports:
        kernel = estimators.SvmKernel(kernel_type.lower(), *kernel_params)
        x = kernel.between(x, _matrix(support_vectors, n_supports))
    scores = estimators.affine(x, _matrix(coefficients, 1), rho[:1])
    if one_class:
        scores = pointwise(lambda a: expr.select(a > 0, expr.const(1, a.dtype), -1), scores)
    return transformed(scores, post_transform)


@operator("SVMClassifier", domain=ML)
def svm_classifier(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
) -> list[Tensor]:
    labels, x = either(classlabels_ints, classlabels_strings), rows_of(x)
    classes = len(labels)
    if not any(vectors_per_class):
        scores = estimators.affine(x, _matrix(coefficients, classes), rho[:1])
        return [best_label(scores, labels), transformed(scores, post_transform)]
    kernel = estimators.SvmKernel(kernel_type.lower(), *kernel_params)
    kernels = kernel.between(x, _matrix(support_vectors, sum(vectors_per_class)))
    scores = estimators.pairwise_scores(
        kernels, _matrix(coefficients, classes - 1), vectors_per_class, rho
    )
    label = best_label(estimators.votes(scores, classes), labels)
    if prob_a:
        scores = estimators.coupled_probabilities(scores, classes, prob_a, prob_b)
    elif classes == 2:
        scores = estimators.two_sided(scores, total=0)
    return [label, transformed(scores, post_transform)]
