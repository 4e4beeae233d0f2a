"""Recognise softmax(score) @ value, however it is spelled, and make it one `Attend`.

The nodes that were matched stay in the graph for as long as anything else uses them.
"""

from __future__ import annotations

from dataclasses import replace

from planish.ir import dims, expr
from planish.ir.analysis import weight_values
from planish.ir.dims import Index
from planish.ir.dtypes import DType
from planish.ir.expr import Const, Expr, Select
from planish.ir.graph import Graph, Map, Node
from planish.ir.reductions import Attend, Dot, Reduce, fits_a_head, reductions_in
from planish.ir.scalar import Op
from planish.ir.terms import substitute, swapped
from planish.passes.matching import Matcher

_MOST_STEPS_FROM_PRODUCT = 10


def recognise_attention(graph: Graph) -> Graph:
    matcher = _AttentionMatcher(graph)
    return graph.with_nodes(map(matcher.recognised, graph.nodes))


class _AttentionMatcher(Matcher):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._constant = weight_values(graph)

    def recognised(self, node: Node) -> Node:
        if not (isinstance(node, Map) and isinstance(node.body, Dot) and len(node.body.over) == 1):
            return node
        dot = node.body
        found = self._as_attention(node, dot)
        # Models that keep channels first write `value @ weights`.
        if found is None and not self._constant.issuperset(
            x.value for x in expr.loads_in(dot.right)
        ):
            found = self._as_attention(node, Dot(dot.over, dot.right, dot.left, dot.precision))
        return found or node

    def _as_attention(self, node: Map, dot: Dot) -> Map | None:
        [key] = dot.over
        cleaned = self._before_nan_is_zeroed(dot.left)
        score = self._softmax_input(dot.left if cleaned is None else cleaned, key)
        self._passed: list[str] = []
        score = None if score is None else self._with_product(score, key, _MOST_STEPS_FROM_PRODUCT)
        if score is None or dot.dtype is not DType.float32 or score.dtype is not DType.float32:
            return None
        attend = Attend((key,), score, dot.right, dot.precision, cleaned is not None)
        axes = dims.indices_in(node.axes)
        columns = (attend.value.variables - score.variables).intersection(axes)
        if not all(map(fits_a_head, (columns, attend.product.over))):
            return None
        for weight in (cleaned, dot.left):
            if isinstance(weight, expr.Load):
                self._passed += self.graph.producers[weight.value].origins
        return replace(node, body=attend, origins=(*self._passed, *node.origins))

    def _before_nan_is_zeroed(self, weight: Expr) -> Expr | None:
        choice = self.definition(weight)
        if isinstance(choice, Select) and self.definition(choice.condition) is expr.is_nan(
            choice.otherwise
        ):
            fill = self.definition(choice.then)
            return choice.otherwise if isinstance(fill, Const) and fill.value == 0 else None
        return None

    def _softmax_input(self, weight: Expr, key: Index) -> Expr | None:
        quotient = self.operands(weight, Op.div)
        if quotient is None or not self._reduces(quotient[1], Op.add, quotient[0], key):
            return None
        exponent = self.operands(quotient[0], Op.exp)
        shifted = None if exponent is None else self.operands(exponent[0], Op.sub)
        if shifted is None or not self._reduces(shifted[1], Op.max, shifted[0], key):
            return None
        return shifted[0]

    def _reduces(self, total: Expr, op: Op, element: Expr, key: Index) -> bool:
        """Tell whether `total` is `element` reduced over all the keys."""
        reduction = self.definition(total)
        if not isinstance(reduction, Reduce) or reduction.op is not op or key in total.variables:
            return False
        index, *others = reduction.over
        same_range = self._known_equal(index.extent, key.extent)
        return not others and same_range and substitute(reduction.body, {index: key}) is element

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
