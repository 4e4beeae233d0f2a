"""Give back its 16-bit operands to attention that a model widens, as PyTorch's own spelling does.

Their products are exact in float32, so the scores lose nothing. The weights are rounded only if the
result is too.
"""

from __future__ import annotations

from dataclasses import replace

from planish.ir.dtypes import DType
from planish.ir.expr import Cast, Expr, Load, Value
from planish.ir.graph import Graph, Map, Node
from planish.ir.reductions import Attend, Dot
from planish.ir.terms import swapped
from planish.rewrite.analysis import pinned_values
from planish.rewrite.matching import Matcher

_HALVES = (DType.float16, DType.bfloat16)


def narrow_widened_attention(graph: Graph) -> Graph:
    matcher, pinned = Matcher(graph), pinned_values(graph)

    def is_only_rounded(value: Value, dtype: DType) -> bool:
        users = (node for node in graph.nodes if value in node.inputs)
        return value not in pinned and all(_rounds_to(user) is dtype for user in users)

    def narrowed(node: Node) -> Node:
        if not (isinstance(node, Map) and isinstance(attend := node.body, Attend)):
            return node
        product = attend.product
        if product.precision is not DType.float32:
            return node
        (query, a), (key, b) = map(matcher.without_scale, product.children)
        half = _stored_as(attend.value)
        if half not in _HALVES or not (_stored_as(query) is _stored_as(key) is half):
            return node
        if attend.precision is not half and not is_only_rounded(node.output, half):
            return node
        score = swapped(attend.score, product, Dot(product.over, query, key, half) * (a * b))
        return replace(node, body=Attend(attend.over, score, attend.value, half, attend.zeroed))

    return graph.with_nodes(map(narrowed, graph.nodes))


def _stored_as(x: Expr) -> DType | None:
    return x.value.dtype if isinstance(x, Load) else None


def _rounds_to(node: Node) -> DType | None:
    match node:
        case Map(body=Cast(operand=Load(), to=dtype)):
            return dtype
    return None
