"""Mixtures of experts: each token goes through the few layers that a router chooses for it."""

from __future__ import annotations

from planish.ir import reductions
from planish.ir.dims import Dim
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import float_dtype, require_rank, same_shape, same_size
from planish.ops.core.elementwise import apply
from planish.ops.core.indexing import checked_load, gather, gather_elements
from planish.ops.core.ordering import top_k
from planish.ops.core.reduction import softmax


def route(logits: Tensor, count: int, *, normalize: bool) -> tuple[Tensor, Tensor]:
    """Return the shares of each token's best experts, and which they are."""
    require_rank(logits, 2, 2)
    best, chosen = top_k(logits, count, 1)
    if normalize:
        return softmax(best, [1]), chosen
    return gather_elements(softmax(logits, [1]), chosen, 1), chosen


def expert_linear(x: Tensor, weights: Tensor, biases: Tensor | None, chosen: Tensor) -> Tensor:
    """`x` is [tokens, choices, inputs] and `weights` [experts, outputs, inputs]."""
    require_rank(weights, 3, 3)
    graph = x.graph
    same_shape(graph, x.shape[:-1], chosen.shape, "the counts of tokens and of their choices")
    depth = same_size(graph, x.shape[2], weights.shape[2], "the inputs of tokens and of experts")

    # Not a Dot: no two rows share their weights, so there is nothing to gain by packing them.
    def element(token: Dim, choice: Dim, output: Dim) -> Expr:
        def term(k: Dim) -> Expr:
            return x[token, choice, k] * checked_load(weights, [chosen[token, choice], output, k])

        return reductions.reduce(Op.add, [depth], term)

    result = graph.map((*chosen.shape, weights.shape[1]), float_dtype(x, weights), element)
    return result if biases is None else apply(Op.add, result, gather(biases, chosen, 0))
