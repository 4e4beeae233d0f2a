"""A paged KV cache, which is [pages, heads, tokens of a page, features].

`pages` is [rows, width]: each row's pages, in order. An index out of range is clamped, because the
scheduler makes them all and a check would sit in attention's inner loop.
"""

from __future__ import annotations

from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ir.expr import TRUE, Expr, Value
from planish.ir.graph import SliceUpdate
from planish.ops.builder import Tensor
from planish.ops.core.indexing import clamped


def write_pages(cache: Tensor, new: Tensor, pages: Tensor, positions: Tensor) -> Tensor:
    """Return the cache with [rows, heads, new tokens, features] at these positions of each row."""
    graph, (pool, _, page_tokens, _) = cache.graph, cache.shape
    graph.require(expr.less(0, pool) & expr.less(0, pages.shape[1]), "the KV cache has no pages")
    index = dims.fresh_indices(new.shape)
    row, head, token, feature = index
    position = clamped(positions[row, token], pages.shape[1] * page_tokens)
    page = clamped(pages[row, position // page_tokens], pool)
    target = page, head, position % page_tokens, feature
    output, body = Value(cache.dtype, cache.shape), cache[dims.axes(cache.shape)]
    update = SliceUpdate(output, body, dims.indices_in(index), target, new[index], TRUE, None)
    return graph.emit(update)[0]


def read_pages(cache: Tensor, pages: Tensor) -> Tensor:
    """Return [rows, heads, tokens, features]. Attention reads it in place."""
    (pool, heads, page_tokens, features), (rows, width) = cache.shape, pages.shape

    def element(row: Dim, head: Dim, token: Dim, feature: Dim) -> Expr:
        page = clamped(pages[row, token // page_tokens], pool)
        return cache[page, head, token % page_tokens, feature]

    return cache.graph.map([rows, heads, width * page_tokens, features], cache.dtype, element)
