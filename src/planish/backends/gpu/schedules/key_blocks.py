"""Which blocks of keys a tile of queries visits, and which of them need no mask."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from planish.backends.gpu.codegen.emitter import Emitter
from planish.backends.gpu.codegen.writer import Block, Tile
from planish.ir import dims, expr
from planish.ir.dims import Dim, Index
from planish.ir.expr import Expr
from planish.ir.reductions import Attend
from planish.ir.terms import substitute, variables_of


@dataclass(frozen=True)
class Keys:
    """One block of keys, inside a loop."""

    number: Tile
    is_interior: bool
    """Whether every query of the tile sees all of them."""
    is_edge: Tile | None = None
    """The opposite, where only the running kernel can tell."""


class KeyBlocks:
    """The blocks from `start` to `stop` hold every key that a query of the tile sees."""

    def __init__(self, emitter: Emitter, attend: Attend, row: Index, tile: Tile, size: int) -> None:
        """`tile` is the number of this one among the tiles of queries."""
        self.emitter, self.row, self._tile, self.size = emitter, row, tile, size
        self._dims = [*map(expr.as_dim, attend.bounds)]
        [self.key], let = attend.over, emitter.writer.let
        self.bounds = [emitter.writer.as_index(emitter.of(x)) for x in attend.bounds]
        self.start = emitter.dim(0)
        self.stop = emitter.dim(dims.ceildiv(self.key.extent, size))
        self.has_first = bool(self._dims) and self._dims[0] != 0
        if self.bounds:
            self.lowest = self._extreme(0, highest=False)
            self.highest = self._extreme(1, highest=True)
            self.start = let("{} // {}", self.lowest, size)
            self.stop = let("tl.maximum({}, {})", self.start, self._blocks_up_to(self.highest))

    def keep_share(self, part: Tile, parts: Dim) -> None:
        """Keep one of several equal runs of the blocks."""
        let, count = self.emitter.writer.let, self.emitter.dim(parts)
        each = let("({0} - {1} + {2} - 1) // {2}", self.stop, self.start, count)
        self.start = let("tl.minimum({} + {} * {}, {})", self.start, part, each, self.stop)
        self.stop = let("tl.minimum({} + {}, {})", self.start, each, self.stop)

    def loops(self, block: Block, is_clear: Expr | None, stages: int) -> Iterator[Keys]:
        """Yield once inside each loop: over the interior, and then over the blocks at its edges.

        The interior is empty unless `is_clear` holds for each query. With None it has no loop.
        """
        writer, let = self.emitter.writer, self.emitter.writer.let
        if is_clear is None:
            with writer.loop(block, self.start, self.stop) as step:
                yield Keys(step, False)
            return
        low, high = self._interior(is_clear)
        with writer.loop(block, low, high) as step:
            yield Keys(step, True)
        count = let("{} - {}", high, low)
        # With as many stages, the loads of a mask would take more shared memory than the interior.
        options = {} if is_clear is expr.TRUE else {"num_stages": min(stages, 2)}
        with writer.loop(block, self.start, let("{} - {}", self.stop, count), **options) as step:
            is_before = writer.condition("{} < {}", step, low)
            yield Keys(let("tl.where({0}, {1}, {1} + {2})", is_before, step, count), False)

    def one_loop(self, block: Block, is_clear: Expr) -> Iterator[Keys]:
        """Like `loops`, but with one for all the blocks, so that their loads never run dry."""
        writer, (low, high) = self.emitter.writer, self._interior(is_clear)
        with writer.loop(block, self.start, self.stop) as step:
            yield Keys(step, False, writer.let("({0} < {1}) | ({0} >= {2})", step, low, high))

    def _interior(self, is_clear: Expr) -> tuple[Tile, Tile]:
        emitter, let = self.emitter, self.emitter.writer.let
        first = self._extreme(0, highest=True)
        if is_clear is expr.TRUE:
            stop = self._extreme(1, highest=False)
        else:
            stop = self._reduced(emitter.choose(emitter.of(is_clear), self.bounds[1], 0), False)
        clamp = "tl.minimum(tl.maximum({}, {}), {})"
        low = let(clamp, self._blocks_up_to(first), self.start, self.stop)
        return low, let(clamp, let("{} // {}", stop, self.size), low, self.stop)

    def bound(self, emitter: Emitter, keys: Keys, axis: int) -> Emitter:
        """Bind the key to a block's lanes. Down the rows, those that no query sees are off.

        So a value is never read from the unused part of a cache, which may hold NaN.
        """
        emitter = emitter.spanning(self.key, axis, self.size, keys.number)
        at = emitter.dim(self.key)
        if keys.is_interior:
            return emitter.given(self.key, at)
        if self.bounds and axis == 0:
            return emitter.given(self.key, at, self._between(at, self.lowest, self.highest))
        return emitter

    def masked(self, emitter: Emitter, keys: Keys, scores: Tile, fill: Expr) -> Tile:
        if keys.is_interior or not self.bounds:
            return emitter.or_else(scores, self.key, fill)
        is_seen = self._between(emitter.dim(self.key), *self.bounds)
        return emitter.choose(is_seen, scores, emitter.of(fill))

    def _between(self, at: Tile, first: Tile, stop: Tile) -> Tile:
        text = "({0} >= {1}) & ({0} < {2})" if self.has_first else "{0} < {2}"
        return self.emitter.writer.let(text, at, first, stop)

    def _blocks_up_to(self, count: Tile) -> Tile:
        return self.emitter.writer.let("({} + {}) // {}", count, self.size - 1, self.size)

    def _extreme(self, side: int, *, highest: bool) -> Tile:
        """Return the lowest or the highest of the queries' first keys (0) or stops (1)."""
        emitter, x, dim = self.emitter, self.bounds[side], self._dims[side]
        if dim is None or not x.shape or not _rises(dim, self.row):
            return self._reduced(x, highest)
        count = emitter.count(self.row)
        tile = Index(-9, dims.ceildiv(self.row.extent, count))
        query = dims.minimum(tile * count + highest * (count - 1), self.row.extent - 1)
        return emitter.given(tile, self._tile).dim(substitute(dim, {self.row: query}))

    def _reduced(self, x: Tile, highest: bool) -> Tile:
        """Lanes past the last query do not count."""
        emitter = self.emitter
        if not x.shape:
            return x
        if (live := emitter.live(self.row)) is not None:
            x = emitter.choose(live, x, 0 if highest else emitter.dim(self.key.extent))
        return emitter.writer.let(f"lanes.{'highest' if highest else 'lowest'}({{}})", x, shape=())


def _rises(dim: Dim, index: Index) -> bool:
    """Tell whether a dim is sure never to fall as the index grows."""
    if index not in variables_of(dim) or dim is index:
        return True
    if isinstance(dim, dims.Sum):
        terms = ((atoms, scale) for atoms, scale in dim.terms if index in variables_of(*atoms))
        return all(
            scale > 0 and len(atoms) == 1 and _rises(atoms[0], index) for atoms, scale in terms
        )
    if isinstance(dim, dims.FloorDiv):
        return isinstance(dim.right, int) and dim.right > 0 and _rises(dim.left, index)
    return isinstance(dim, dims.Min | dims.Max) and all(_rises(x, index) for x in dim.children)
