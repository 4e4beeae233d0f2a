"""Einstein summation, as a chain of matmuls."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from planish.errors import ModelError
from planish.ir import dims, reductions
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import common_dtype
from planish.ops.core.elementwise import broadcast_index, broadcast_shapes, pointwise

_ELLIPSIS = "..."
_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


class _Factor(NamedTuple):
    tensor: Tensor
    labels: Sequence[str]


def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    """As NumPy's."""
    graph, dtype = operands[0].graph, common_dtype(*operands)
    factors, wanted = _parse(equation, operands)
    sizes: dict[str, Dim] = {}
    for tensor, labels in factors:
        for label, size in zip(labels, tensor.shape, strict=True):
            [sizes[label]] = broadcast_shapes(graph, [sizes.get(label, 1)], [size])

    def needed(group: Sequence[int]) -> list[str]:
        """Return the labels of some factors that are still needed once they are multiplied."""
        outside = {*wanted, *_labels(f for k, f in enumerate(factors) if k not in group)}
        return [label for label in _labels(factors[k] for k in group) if label in outside]

    def result_size(pair: Sequence[int]) -> int:
        return dims.estimate(dims.product(sizes[label] for label in needed(pair)))

    factors = [_contract([each], needed([k]), sizes, dtype) for k, each in enumerate(factors)]
    while len(factors) > 1:
        first, second = pair = min(itertools.combinations(range(len(factors)), 2), key=result_size)
        kept = wanted if len(factors) == 2 else needed(pair)
        factors[first] = _contract([factors[first], factors[second]], kept, sizes, dtype)
        del factors[second]
    return pointwise(lambda a: a, _contract(factors, wanted, sizes, dtype).tensor, dtype=dtype)


def _labels(factors: Iterable[_Factor]) -> list[str]:
    return list(dict.fromkeys(label for factor in factors for label in factor.labels))


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[_Factor], list[str]]:
    """Return the factors and the result's labels. The axes of an ellipsis are labelled too."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands) or not all(map(_TERM.fullmatch, [*terms, right])):
        raise ModelError(f"{equation!r} is not an equation for {len(operands)} operands")

    def spelled(term: str, unnamed: int) -> list[str]:
        head, ellipsis, tail = term.partition(_ELLIPSIS)
        return [*head, *(str(axis) for axis in range(-unnamed, 0) if ellipsis), *tail]

    unnamed = [x.rank - len(t.replace(_ELLIPSIS, "")) for t, x in zip(terms, operands, strict=True)]
    factors = list(map(_Factor, operands, map(spelled, terms, unnamed)))
    if not arrow:
        once = [label for label, n in Counter(left).items() if n == 1 and label.isalpha()]
        right = _ELLIPSIS + "".join(sorted(once))
    wanted = spelled(right, max(unnamed))
    ranks_fit = all(len(labels) == tensor.rank for tensor, labels in factors)
    if not ranks_fit or len({*wanted} & {*_labels(factors)}) < len(wanted):
        raise ModelError(f"{equation!r} does not suit {[list(x.shape) for x in operands]}")
    return factors, wanted


def _contract(
    factors: Sequence[_Factor], kept: Sequence[str], sizes: Mapping[str, Dim], precision: DType
) -> _Factor:
    """Multiply one or two factors, and sum over the labels that are not kept."""
    graph = factors[0].tensor.graph
    summed = [label for label in _labels(factors) if label not in kept]
    extents = [sizes[label] for label in summed]

    def element(*outer: Dim) -> Expr:
        def load(factor: _Factor, inner: Sequence[Dim]) -> Expr:
            at = dict(zip([*kept, *summed], [*outer, *inner], strict=True))
            x, full = factor.tensor, tuple(sizes[label] for label in factor.labels)
            return x[broadcast_index(graph, x.shape, [at[label] for label in factor.labels], full)]

        if len(factors) == 1:
            return reductions.reduce(Op.add, extents, lambda *inner: load(factors[0], inner))
        left, right = factors
        return reductions.dot(extents, lambda *k: (load(left, k), load(right, k)), precision)

    return _Factor(graph.map([sizes[label] for label in kept], precision.compute, element), kept)
