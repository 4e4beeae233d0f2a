"""Rewrites a variance written as E[x²] - E[x]², which loses precision, as E[(x - E[x])²].

However it is scaled, such a difference is a·Σx² - (a/n)·(Σx)², which is a·Σ(x - Σx/n)².
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations

from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Apply, Cast, Const, Expr, Load, Value
from planish.ir.graph import Graph, Map
from planish.ir.reductions import Reduce
from planish.ir.scalar import Op
from planish.ir.terms import substitute
from planish.passes.simplify import simplify
from planish.rewrite.rewriter import Rewriter

_MOST_STEPS = 6
_MOST_NESTED_ADDITIONS = 2
_ROUNDING_OF_RECIPROCALS = {DType.float32: 1e-6, DType.float64: 1e-15}


@dataclass(frozen=True)
class _Monomial:
    """`scale * top / bottom`, times some sums."""

    scale: float = 1.0
    top: Dim = 1
    bottom: Dim = 1
    sums: tuple[Reduce, ...] = ()

    def __mul__(self, other: _Monomial) -> _Monomial:
        sizes = self.top * other.top, self.bottom * other.bottom
        return _Monomial(self.scale * other.scale, *sizes, self.sums + other.sums)

    def inverse(self) -> _Monomial:
        return _Monomial(1 / self.scale, self.bottom, self.top)

    def has_factor(self, wanted: float, dtype: DType) -> bool:
        ratio, rest = dims.divide(self.top * _lead(self.bottom), self.bottom)
        if rest != 0 or not isinstance(ratio, int):
            return False
        factor = self.scale * ratio / _lead(self.bottom)
        return math.isclose(factor, wanted, rel_tol=_ROUNDING_OF_RECIPROCALS[dtype])


def _lead(size: Dim) -> int:
    return dims.terms_of(size)[0][1]


def stabilise_variance(graph: Graph) -> Graph:
    rewriter = _VarianceRewriter(graph)
    result = rewriter.replace_maps(rewriter.stabilised)
    # The model mostly has the same mean already.
    return graph if len(rewriter.nodes) == len(graph.nodes) else simplify(result)


class _VarianceRewriter(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._totals: set[Value] = set()
        """The sums so far, and what is made of them and scalars alone."""

    def stabilised(self, node: Map) -> Map | None:
        if not node.body.dtype.is_float:
            return None
        tensors = [value for value in node.inputs if value in self._totals or value.size != 1]
        if node.body.loops or (tensors and self._totals.issuperset(tensors)):
            self._totals.add(node.output)
        if node.body.loops or sum(load.value in self._totals for load in node.loads) < 2:
            return None
        addends = list(self._addends(node.body, 1, _MOST_NESTED_ADDITIONS))
        monomials = [self._monomial(x, _MOST_STEPS) for _, x in addends]
        for i, j in permutations(range(len(addends)), 2):
            first, second = monomials[i], monomials[j]
            if first is None or second is None:
                continue
            first, second = first * _Monomial(addends[i][0]), second * _Monomial(addends[j][0])
            if self._cancel(first, second, node.body.dtype):
                others = [x for k, x in enumerate(addends) if k not in (i, j)]
                return self._centred(node, first, second.sums[0], others)
        return None

    def _centred(
        self, node: Map, squares: _Monomial, values: Reduce, others: list[tuple[int, Expr]]
    ) -> Map:
        dtype = max(squares.sums[0].dtype, values.dtype, key=lambda each: each.bits)
        x = expr.cast(values.body, dtype)
        mean = Reduce(Op.add, values.over, x) / values.extent
        over = dims.indices_in(dims.fresh_indices(index.extent for index in values.over))
        deviation = substitute(x, dict(zip(values.over, over, strict=True)))
        deviation -= self.staged(node.axes, mean)
        total = Reduce(Op.add, over, deviation * deviation)
        body = expr.cast(total * squares.scale * squares.top / squares.bottom, node.body.dtype)
        for sign, addend in others:
            body += expr.cast(addend, body.dtype) * sign
        return replace(node, body=body)

    def _cancel(self, squares: _Monomial, squared: _Monomial, dtype: DType) -> bool:
        """Tell whether these are a·Σx² and -(a/n)·(Σx)²."""
        if (len(squares.sums), len(squared.sums)) != (1, 2):
            return False
        [total] = squares.sums
        if not (squared * squares.inverse() * _Monomial(top=total.extent)).has_factor(-1, dtype):
            return False
        factors = self.operands(total.body, Op.mul)
        if factors is None:
            return False
        magnitude = self.operands(factors[0], Op.abs) if factors[0] is factors[1] else None
        elements = list(magnitude or factors)
        for each in squared.sums:
            if [i.extent for i in each.over] != [i.extent for i in total.over]:
                return False
            elements.append(substitute(each.body, dict(zip(each.over, total.over, strict=True))))
        return len({self._before_widening(x) for x in elements}) == 1

    def _before_widening(self, x: Expr) -> Expr:
        inner = self.behind(x)
        widens = isinstance(inner, Cast) and inner.to is inner.dtype and inner.dtype.is_float
        if widens and inner.children[0].dtype.bits < inner.dtype.bits:
            return self._before_widening(inner.children[0])
        return x

    def _addends(self, x: Expr, sign: int, depth: int) -> Iterator[tuple[int, Expr]]:
        inner = self.definition(x) if self._is_total(x) else x
        if depth and isinstance(inner, Apply) and inner.op in (Op.add, Op.sub):
            a, b = inner.operands
            yield from self._addends(a, sign, depth - 1)
            yield from self._addends(b, sign if inner.op is Op.add else -sign, depth - 1)
        else:
            yield sign, x

    def _is_total(self, x: Expr) -> bool:
        return not isinstance(x, Load) or x.value in self._totals

    def _monomial(self, x: Expr, steps: int) -> _Monomial | None:
        x = self.definition(x)
        if isinstance(x, Const):
            return _Monomial(x.value) if x.value and math.isfinite(x.value) else None
        if isinstance(x, Cast):
            size = expr.as_dim(self.behind(x.operand))
            return _Monomial(top=size) if size is not None and x.dtype.is_float else None
        if isinstance(x, Reduce) and x.op is Op.add and steps:
            return self._sum(x, steps)
        if not isinstance(x, Apply) or x.op not in (Op.neg, Op.mul, Op.div) or not steps:
            return None
        is_square = x.op is Op.mul and x.operands[0] is x.operands[1]
        if is_square and (root := self.operands(x.operands[0], Op.sqrt)):
            inner = self._monomial(root[0], steps - 1)
            return inner if inner and inner.scale > 0 and len(inner.sums) == 1 else None
        a = self._monomial(x.operands[0], steps - 1)
        if a is None or x.op is Op.neg:
            return a and a * _Monomial(-1)
        b = self._monomial(x.operands[1], steps - 1)
        if b is None or x.op is Op.mul:
            return b and a * b
        return None if b.sums else a * b.inverse()

    def _sum(self, outer: Reduce, steps: int) -> _Monomial:
        """A mean over several axes may be taken one at a time."""
        inner = self._monomial(outer.body, steps - 1) if self._is_total(outer.body) else None
        if inner is None or len(inner.sums) != 1:
            return _Monomial(sums=(outer,))
        [each] = inner.sums
        return replace(inner, sums=(Reduce(Op.add, outer.over + each.over, each.body),))
