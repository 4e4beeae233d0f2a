"""Rewrite a variance that a model spells as E[x²] - E[x]², which cancels, as E[(x - E[x])²]."""

from __future__ import annotations

from dataclasses import replace

from planish.ir.expr import Expr, as_expr
from planish.ir.graph import Graph, Map, Node
from planish.ir.reductions import Reduce
from planish.ir.scalar import Op
from planish.ir.terms import substitute
from planish.passes.matching import Matcher


def stabilise_variance(graph: Graph) -> Graph:
    matcher = _VarianceMatcher(graph)
    return graph.with_nodes(map(matcher.stabilised, graph.nodes))


class _VarianceMatcher(Matcher):
    def stabilised(self, node: Node) -> Node:
        if not isinstance(node, Map) or not node.body.dtype.is_float or len(node.loads) != 2:
            return node
        difference = self.operands(node.body, Op.sub)
        mean = None if difference is None else self._root(difference[1])
        if difference is None or mean is None:
            return node
        squares, values = self._summed(difference[0]), self._summed(mean)
        if squares is None or values is None:
            return node
        if [i.extent for i in squares.over] != [i.extent for i in values.over]:
            return node
        x = substitute(values.body, dict(zip(values.over, squares.over, strict=True)))
        if self._root(squares.body) is not x:
            return node
        total = Reduce(Op.add, squares.over, (x - mean) * (x - mean))
        return replace(node, body=total / total.extent)

    def _root(self, square: Expr) -> Expr | None:
        factors = self.operands(square, Op.mul)
        return factors[0] if factors is not None and factors[0] is factors[1] else None

    def _summed(self, mean: Expr) -> Reduce | None:
        """Return the sum if `mean` is one divided by its count."""
        quotient = self.operands(mean, Op.div)
        total = None if quotient is None else self.definition(quotient[0])
        if quotient is None or not isinstance(total, Reduce) or total.op is not Op.add:
            return None
        return total if self.definition(quotient[1]) is as_expr(total.extent, total.dtype) else None
