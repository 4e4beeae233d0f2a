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

    def __init__(self, emitter: Emitter, attend: Attend, row: Index, size: int) -> None:
        self.emitter, self.row, self.size = emitter, row, size
        [self.key], let = attend.over, emitter.writer.let
        self.bounds = [emitter.writer.as_index(emitter.of(x)) for x in attend.bounds]
        self.start = emitter.dim(0)
        self.stop = emitter.dim(dims.ceildiv(self.key.extent, size))
        self.has_first = bool(attend.bounds) and expr.as_dim(attend.bounds[0]) != 0
        if self.bounds:
            self.lowest, self.highest = self._least(self.bounds[0]), self._most(self.bounds[1])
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
        let, (first, stop) = self.emitter.writer.let, self.bounds
        if is_clear is not expr.TRUE:
            stop = self.emitter.choose(self.emitter.of(is_clear), stop, 0)
        clamp = "tl.minimum(tl.maximum({}, {}), {})"
        low = let(clamp, self._blocks_up_to(self._most(first)), self.start, self.stop)
        return low, let(clamp, let("{} // {}", self._least(stop), self.size), low, self.stop)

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

    def _most(self, x: Tile) -> Tile:
        return self._over_queries("highest", x, 0)

    def _least(self, x: Tile) -> Tile:
        return self._over_queries("lowest", x, self.emitter.dim(self.key.extent))

    def _over_queries(self, function: str, x: Tile, idle: object) -> Tile:
        """Lanes past the last query count as `idle`."""
        if not x.shape:
            return x
        live = self.emitter.live(self.row)
        x = x if live is None else self.emitter.choose(live, x, idle)
        return self.emitter.writer.let("lanes.{}({})", function, x, shape=())
