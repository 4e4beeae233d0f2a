"""Rewrites a graph to compute in float64.

Roundings to 16 and 32 bits go, the model's own Casts among them: they are how the model saves
time, and what is being judged. Roundings to integers and to floats of 8 bits or fewer stay, as
quantisation is part of what the model means. Weights and literals keep their exact values, so a
mask of -3.4e38 or a clip at 65504 does what it did.
"""

from __future__ import annotations

from dataclasses import fields, replace
from typing import Any

from planish.ir import expr
from planish.ir.dtypes import DType
from planish.ir.expr import Bitcast, Cast, Const, Expr, Load, Value
from planish.ir.graph import Compute, Graph, Node
from planish.ir.terms import Term, Visit, rewrite

_WIDENED = (DType.float16, DType.bfloat16, DType.float32)


def widen(graph: Graph) -> tuple[Graph, dict[Value, Value]]:
    """Return the new graph, which takes the same inputs, and what each new value stands for."""
    widener = _Widener({*graph.inputs, *graph.constants})
    return widener.graph(graph), {new: old for old, new in widener.wide.items()}


def _wide(x: Expr) -> Expr:
    return expr.cast(x, DType.float64) if x.dtype.is_float else x


class _Widener:
    def __init__(self, given: set[Value]) -> None:
        self._given = given
        """These widen as they are loaded, which spares a copy of the weights."""
        self.wide: dict[Value, Value] = {}

    def graph(self, graph: Graph) -> Graph:
        nodes = tuple(map(self._node, graph.nodes))
        inputs, outputs = self._part((graph.inputs, graph.outputs))
        return replace(graph, inputs=inputs, nodes=nodes, outputs=outputs)

    def _part(self, part: Any) -> Any:
        if isinstance(part, tuple):
            return tuple(map(self._part, part))
        if isinstance(part, Value) and part.dtype in _WIDENED and part not in self._given:
            return self.wide.setdefault(part, replace(part, dtype=DType.float64))
        return self.graph(part) if isinstance(part, Graph) else part

    def _node(self, node: Node) -> Node:
        node = replace(node, **{f.name: self._part(getattr(node, f.name)) for f in fields(node)})
        if not isinstance(node, Compute):
            return node
        # Sizes such as floor(height * scale) must come out as they do in the model's own types.
        if not node.output.dtype.is_float and not any(v.dtype.is_float for v in node.inputs):
            return node
        return node.with_terms(lambda term: rewrite(term, self._rule))

    def _rule(self, term: Term, visit: Visit) -> Any:
        match term:
            case Const():
                return _wide(term)
            case Load():
                index = [visit(i) for i in term.index]
                return _wide(expr.load(self._part(term.value), index, visit(term.mask)))
            case Cast():
                to = DType.float64 if term.to in _WIDENED else term.to
                return _wide(expr.cast(visit(term.operand), to))
            case Bitcast():
                bits = expr.cast(visit(term.operand), term.operand.dtype)
                return _wide(expr.bitcast(bits, term.dtype))
        return None
