"""Runs attention on 16-bit operands where the model casts them to float32 first, as PyTorch does.

Their products are exact in float32, so the scores lose nothing. The softmax's weights are rounded
to 16 bits only if the result is too.
"""

from __future__ import annotations

from dataclasses import replace

from planish.ir.dtypes import DType
from planish.ir.expr import Cast, Expr, Load, Value
from planish.ir.graph import Graph, Map, Node
from planish.ir.reductions import Attend, Dot
from planish.ir.terms import swapped
from planish.rewrite.rewriter import Rewriter

_HALVES = (DType.float16, DType.bfloat16)


def narrow_widened_attention(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)

    def is_only_rounded(value: Value, dtype: DType) -> bool:
        users = rewriter.users[value]
        return value not in rewriter.pinned and all(_rounds_to(user) is dtype for user in users)

    def narrowed(node: Map) -> Map | None:
        attend = node.body
        if not isinstance(attend, Attend) or attend.product.precision is not DType.float32:
            return None
        product = attend.product
        (query, a), (key, b) = map(rewriter.without_scale, product.children)
        half = _stored_as(attend.value)
        if half not in _HALVES or not (_stored_as(query) is _stored_as(key) is half):
            return None
        if attend.precision is not half and not is_only_rounded(node.output, half):
            return None
        score = swapped(attend.score, product, Dot(product.over, query, key, half) * (a * b))
        return replace(node, body=Attend(attend.over, score, attend.value, half, attend.zeroed))

    return rewriter.replace_maps(narrowed)


def _stored_as(x: Expr) -> DType | None:
    return x.value.dtype if isinstance(x, Load) else None


def _rounds_to(node: Node) -> DType | None:
    match node:
        case Map(body=Cast(operand=Load(), to=dtype)):
            return dtype
    return None
