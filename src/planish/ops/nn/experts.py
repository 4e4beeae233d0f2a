"""Mixtures of experts: each token goes through the few layers that a router chooses for it."""

from __future__ import annotations

from planish.ir import expr, reductions
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import require_rank
from planish.ops.core.elementwise import apply, pointwise
from planish.ops.core.indexing import gather, gather_elements
from planish.ops.core.ordering import argsort, top_k
from planish.ops.core.reduction import softmax
from planish.ops.core.views import reshape, transpose
from planish.ops.nn.grouped_matmul import grouped_matmul


def route(logits: Tensor, count: int, *, normalize: bool) -> tuple[Tensor, Tensor]:
    """Return the shares of each token's best experts, and which they are."""
    require_rank(logits, 2, 2)
    best, chosen = top_k(logits, count, 1)
    if normalize:
        return softmax(best, [1]), chosen
    return gather_elements(softmax(logits, [1]), chosen, 1), chosen


class Routing:
    """A row for each choice of each token, sorted by expert so that matmuls can be grouped."""

    def __init__(self, chosen: Tensor, experts: Dim) -> None:
        flat, self._shape = reshape(chosen, [chosen.size]), chosen.shape
        self._order = argsort(flat, 0)
        self._experts = gather(flat, self._order, 0)

        def end(expert: Dim) -> Expr:
            return reductions.reduce(
                Op.add, [flat.size], lambda row: expr.cast(flat[row] <= expert, DType.int64)
            )

        self._ends = flat.graph.map([experts], DType.int64, end)

    def rows_of(self, tokens: Tensor) -> Tensor:
        """Take each row's token from [tokens, features]."""
        choices = expr.maximum(self._shape[1], 1)
        return gather(tokens, pointwise(lambda row: row / choices, self._order), 0)

    def linear(self, rows: Tensor, weights: Tensor, biases: Tensor | None) -> Tensor:
        """`weights` is [experts, outputs, inputs]."""
        require_rank(weights, 3, 3)
        result = grouped_matmul(rows, transpose(weights, [0, 2, 1]), self._ends)
        return result if biases is None else apply(Op.add, result, gather(biases, self._experts, 0))

    def by_token(self, rows: Tensor) -> Tensor:
        """Return the rows as [tokens, choices, features]."""
        return gather(rows, reshape(argsort(self._order, 0), self._shape), 0)
