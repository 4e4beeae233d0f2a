"""SpaceToBatch, BatchToSpace and patch extraction, on images of [batch, *spatial, ...]."""

from __future__ import annotations

from collections.abc import Sequence

from planish.errors import ModelError
from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ir.expr import Expr
from planish.ops.builder import Tensor
from planish.ops.checks import require_rank
from planish.ops.core.linear import Window
from planish.ops.core.views import reshape


def space_to_batch(x: Tensor, block: Sequence[int]) -> Tensor:
    """Make an item of the batch of each phase within a block; the phase varies slowest."""
    end = _spatial_end(x, block)
    batch, spatial = x.shape[0], x.shape[1:end]
    whole = expr.all_of([expr.equal(rest, 0) for rest in map(dims.mod, spatial, block)])
    x.graph.require(whole, "{} does not make blocks of {}", spatial, tuple(block))
    inner = (*map(dims.floordiv, spatial, block), *x.shape[end:])

    def element(*index: Dim) -> Expr:
        phases, (item, *place) = index[: len(block)], index[len(block) :]
        source = (at * size + phase for at, size, phase in zip(place, block, phases, strict=False))
        return x[item, *source, *place[len(block) :]]

    phased = x.graph.map((*block, batch, *inner), x.dtype, element)
    return reshape(phased, (dims.product(block) * batch, *inner))


def batch_to_space(x: Tensor, block: Sequence[int]) -> Tensor:
    """The inverse of `space_to_batch`."""
    end = _spatial_end(x, block)
    batch = dims.floordiv(x.shape[0], dims.product(block))
    phased = reshape(x, (*block, batch, *x.shape[1:]))

    def element(*index: Dim) -> Expr:
        phases, place = map(dims.mod, index[1:], block), map(dims.floordiv, index[1:], block)
        return phased[*phases, index[0], *place, *index[end:]]

    spatial = (size * times for size, times in zip(x.shape[1:], block, strict=False))
    return x.graph.map((batch, *spatial, *x.shape[end:]), x.dtype, element)


def _spatial_end(x: Tensor, block: Sequence[int]) -> int:
    if min(block, default=1) < 1:
        raise ModelError(f"a block of {list(block)} must have positive sizes")
    require_rank(x, len(block) + 1)
    return len(block) + 1


def patches(x: Tensor, windows: Sequence[Window]) -> Tensor:
    """From [batch, *spatial, channels] to [batch, *positions, taps * channels]."""
    rank = len(windows)
    counts = [w.count(x.graph, size) for w, size in zip(windows, x.shape[1:-1], strict=True)]

    def element(item: Dim, *index: Dim) -> Expr:
        return x.padded([item, *map(Window.source, windows, index, index[rank:]), index[-1]])

    outer, inner = (x.shape[0], *counts), (*(window.size for window in windows), x.shape[-1])
    return reshape(x.graph.map(outer + inner, x.dtype, element), (*outer, dims.product(inner)))
