"""Decodes packed weights in registers, into an operand of a matrix instruction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from planish.backends.gpu.codegen.emitter import Emitter
from planish.backends.gpu.codegen.writer import Tile
from planish.backends.gpu.passes.words import place_of
from planish.ir import dims, expr
from planish.ir.dims import Index
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.terms import substitute


@dataclass(frozen=True)
class Words:
    depth: Index
    column: Index
    fields: int
    precision: DType

    def decoded(self, emitter: Emitter, weight: Expr, step: Index, length: int) -> Tile:
        """Return the tile of a step's `length` weights, for each of the emitter's columns."""
        writer, width = emitter.writer, emitter.count(self.column)
        spans = length // (4 * self.fields)
        span, word = Index(-3, spans), Index(-4, 4)
        places = [step * length + place_of(span, word, n, self.fields) for n in range(self.fields)]
        weights = [substitute(weight, {self.depth: at}) for at in places]

        def with_spans(numbers: Tile) -> Emitter:
            bound = emitter.given(span, numbers)
            if dims.mod(self.depth.extent, length) == 0:
                return bound
            inside = expr.less(substitute(places[0], {word: 0}), self.depth.extent)
            return emitter.given(span, numbers, bound.of(inside))

        lanes = writer.lanes(4 * spans, 0)
        by_word = with_spans(writer.let("{} // 4", lanes)).given(word, writer.let("{} % 4", lanes))
        by_span = with_spans(writer.lanes(spans, 0))
        # A span's scale and zero point are loaded once, and not for each of its words.
        for load in expr.loads_in(*weights):
            if word not in load.variables and {step, self.column} <= load.variables:
                address = writer.broadcast(by_span.address(load), (spans, width))
                tile = by_span.read(address, by_span.live(load, span, where=load.mask))
                text, shape = "tl.broadcast_to({}[:, None, :], {}).reshape({})", (4 * spans, width)
                tile = writer.let(text, tile, (spans, 4, width), shape, shape=shape)
                by_word = by_word.given(load, emitter.convert(tile, load.value.dtype, load.dtype))
        tiles = [by_word.factor(x, self.precision, word, self.column, span) for x in weights]
        apart, shape = (spans, 4, width, self.fields // 2, 2), (length, width)
        text = f"{_stacked(tiles)}.reshape({apart}).permute(0, 3, 1, 4, 2).reshape({shape})"
        return writer.variable(writer.block_of(*tiles), text, shape)


def _stacked(tiles: Sequence[Tile]) -> str:
    """Return the text that lays tiles along new last axes, each of two."""
    if len(tiles) == 1:
        return tiles[0].name
    return f"tl.join({_stacked(tiles[::2])}, {_stacked(tiles[1::2])})"
