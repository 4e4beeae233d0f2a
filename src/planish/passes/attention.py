"""Recognises softmax(score) @ value, however it is written, and makes it one `Attend`.

The nodes that were matched stay in the graph for as long as anything else uses them.
"""

from __future__ import annotations

import math
from dataclasses import replace

from planish.ir import dims, expr
from planish.ir.dims import Index
from planish.ir.dtypes import DType
from planish.ir.expr import Const, Expr, Select
from planish.ir.graph import Graph, Map
from planish.ir.reductions import Attend, Dot, Reduce, Zeroed, fits_a_head, reductions_in
from planish.ir.scalar import Op
from planish.ir.terms import substitute, swapped
from planish.rewrite.rewriter import Rewriter

_MOST_STEPS_FROM_PRODUCT = 10


def recognise_attention(graph: Graph) -> Graph:
    rewriter = _AttentionRewriter(graph)
    return rewriter.replace_maps(rewriter.recognised)


class _AttentionRewriter(Rewriter):
    def recognised(self, node: Map) -> Map | None:
        dot = node.body
        if not isinstance(dot, Dot) or len(dot.over) != 1:
            return None
        found = self._as_attention(node, dot)
        # Models that keep channels first write `value @ weights`.
        if found is None and not self.is_weight(dot.right):
            return self._as_attention(node, Dot(dot.over, dot.right, dot.left, dot.precision))
        return found

    def _as_attention(self, node: Map, dot: Dot) -> Map | None:
        [key] = dot.over
        weights, is_zeroed = self._before_zeroing(dot.left)
        score = self._softmax_input(weights, key)
        if score is None or (zeroed := self._zeroed(is_zeroed, weights, score, key)) is None:
            return None
        self._passed: list[str] = []
        score = self._with_product(score, key, _MOST_STEPS_FROM_PRODUCT)
        if score is None or dot.dtype is not DType.float32 or score.dtype is not DType.float32:
            return None
        attend = Attend((key,), score, dot.right, dot.precision, zeroed)
        axes = dims.indices_in(node.axes)
        columns = (attend.value.variables - score.variables).intersection(axes)
        if not all(map(fits_a_head, (columns, attend.product.over))):
            return None
        for weight in dict.fromkeys((weights, dot.left)):
            if isinstance(weight, expr.Load):
                self._passed += self.graph.producers[weight.value].origins
        return replace(node, body=attend, origins=(*self._passed, *node.origins))

    def _before_zeroing(self, weight: Expr) -> tuple[Expr, Expr]:
        """Return a weight, and the condition on which zero stands for it."""
        choice = self.definition(weight)
        if isinstance(choice, Select):
            fill = self.definition(choice.then)
            if isinstance(fill, Const) and fill.value == 0:
                return choice.otherwise, self.definition(choice.condition)
        return weight, expr.FALSE

    def _zeroed(self, condition: Expr, weight: Expr, score: Expr, key: Index) -> Zeroed | None:
        if condition is expr.FALSE:
            return Zeroed.none
        if condition is expr.is_nan(weight):
            return Zeroed.every_nan
        of_each = self._reduced(condition, Op.min, key)
        masked = of_each is not None and self.definition(of_each) is expr.equal(score, -math.inf)
        return Zeroed.masked_row if masked else None

    def _softmax_input(self, weight: Expr, key: Index) -> Expr | None:
        quotient = self.operands(weight, Op.div)
        if quotient is None or self._reduced(quotient[1], Op.add, key) is not quotient[0]:
            return None
        exponent = self.operands(quotient[0], Op.exp)
        shifted = None if exponent is None else self.operands(exponent[0], Op.sub)
        if shifted is None or self._reduced(shifted[1], Op.max, key) is not shifted[0]:
            return None
        return shifted[0]

    def _reduced(self, total: Expr, op: Op, key: Index) -> Expr | None:
        """If `total` is a reduction over all the keys, return its element at `key`."""
        reduction = self.definition(total)
        if not isinstance(reduction, Reduce) or reduction.op is not op or key in total.variables:
            return None
        index, *others = reduction.over
        if others or not self._known_equal(index.extent, key.extent):
            return None
        return substitute(reduction.body, {index: key})

    def _known_equal(self, a: dims.Dim, b: dims.Dim) -> bool:
        required = (requirement.condition for requirement in self.graph.requirements)
        return a == b or not {expr.equal(a, b), expr.equal(b, a)}.isdisjoint(required)

    def _with_product(self, score: Expr, key: Index, steps: int) -> Expr | None:
        """Inline the chain that leads from the product of query and key to `score`."""
        if isinstance(score, Dot):
            query, keys = sorted((score.left, score.right), key=lambda x: key in x.variables)
            proper = key in keys.variables and key not in query.variables
            return Dot(score.over, query, keys, score.precision) if proper else None
        if steps == 0 or reductions_in(score):
            return None
        for load in expr.loads_in(score):
            inner = self.behind(load)
            if inner is not load and key in load.variables:
                found = self._with_product(inner, key, steps - 1)
                if found is not None:
                    self._passed += self.graph.producers[load.value].origins
                    return swapped(score, load, found)
        return None
