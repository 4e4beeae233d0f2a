"""Batches of sequences of different lengths, packed one after another along the first axis."""

from __future__ import annotations

from planish.ir import expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.reductions import reduce
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import require_rank
from planish.ops.core.creation import full, vector
from planish.ops.core.elementwise import cast
from planish.ops.core.scans import cumulative
from planish.ops.core.scatter import scatter

_INDEX = DType.int64


class Ragged:
    """`offsets` has where each sequence starts, and then the count of `tokens`."""

    def __init__(self, offsets: Tensor, tokens: Dim) -> None:
        require_rank(offsets, 1, 1)
        graph, self.tokens = offsets.graph, tokens
        graph.require(expr.less(0, offsets.size), "the offsets of sequences cannot be empty")
        self.offsets, self.batch = cast(offsets, _INDEX), graph.clamp_size(offsets.size - 1)
        shortest, longest = (reduce(op, [self.batch], self.length) for op in (Op.min, Op.max))
        is_whole = expr.equal(self.offsets[0], 0) & expr.equal(self.offsets[self.batch], tokens)
        found = [expr.cast(is_whole & (shortest >= 0), _INDEX), expr.clip(longest, 0, tokens)]
        is_valid, self.longest = graph.sizes(vector(graph, found), signed=False)
        graph.require(expr.less(0, is_valid), "offsets must rise from 0 to {}", tokens)
        starts = scatter(
            full(graph, [tokens], _INDEX, 0),
            graph.map([self.batch], _INDEX, lambda item: item),
            lambda item: [self.offsets[item]],
            only=lambda item: self.length(item) > 0,
        )
        self._items = cumulative(Op.max, starts, 0)

    def length(self, item: Dim) -> Expr:
        return self.offsets[item + 1] - self.offsets[item]

    def place(self, token: Dim) -> tuple[Dim, Expr]:
        """Return a token's sequence, and its position there."""
        item = expr.computed(self._items[token], self.batch)
        return item, token - self.offsets[item]

    def load(self, x: Tensor, item: Dim, position: Expr, *rest: Dim) -> Expr:
        """Outside its sequence, a token is zeros."""
        inside = (position >= 0) & (position < self.length(item))
        return expr.branch(
            inside, x[expr.computed(self.offsets[item] + position, self.tokens), *rest], 0
        )

    def padded(self, x: Tensor) -> Tensor:
        """From [tokens, ...] to [batch, longest, ...]."""
        return x.graph.map(
            (self.batch, self.longest, *x.shape[1:]),
            x.dtype,
            lambda item, at, *rest: self.load(x, item, expr.position(at), *rest),
        )

    def packed(self, x: Tensor) -> Tensor:
        """The inverse of `padded`."""

        def element(token: Dim, *rest: Dim) -> Expr:
            item, position = self.place(token)
            return x[item, expr.computed(position, self.longest), *rest]

        return x.graph.map((self.tokens, *x.shape[2:]), x.dtype, element)
