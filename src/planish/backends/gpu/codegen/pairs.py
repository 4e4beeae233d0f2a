"""Turns loads of an element's neighbour, as in an interleaved rotation, into register moves.

Such a load is not contiguous, so Triton would fetch it an element at a time.
"""

from __future__ import annotations

from planish.backends.gpu.codegen.emitter import Emitter
from planish.backends.gpu.codegen.writer import Tile, in_memory
from planish.backends.kernel import offset_of
from planish.ir import dims, expr
from planish.ir.dims import Index
from planish.ir.expr import FALSE, Expr, Load
from planish.ir.reductions import outer_loads
from planish.ir.terms import substitute, variables_of


def with_pairs(emitter: Emitter, x: Expr, column: Index) -> Emitter:
    """`column` must span the tile's columns, from an even number on."""
    if dims.mod(column.extent, 2) != 0 or emitter.count(column) < 2:
        return emitter
    for load in outer_loads(x):
        if (bits := _from_pair(emitter, load, column)) is not None:
            stored = in_memory(load.value.dtype)
            emitter = emitter.given(load, emitter.convert(bits, stored, load.dtype))
    return emitter


def _from_pair(emitter: Emitter, load: Load, column: Index) -> Tile | None:
    pair, let = Index(-8, column.extent // 2), emitter.writer.let
    offsets = [substitute(offset_of(load), {column: 2 * pair + n}) - 2 * pair for n in (0, 1)]
    even, odd = (substitute(load.mask, {column: 2 * pair + n}) for n in (0, 1))
    if FALSE in (even, odd):  # What every other lane would read does not matter.
        offsets = [offsets[even is FALSE]] * 2
    picks = [dims.mod(offset, 2) for offset in offsets]
    start = offsets[0] - picks[0]
    if picks not in ([0, 0], [1, 1], [1, 0]) or offsets[1] - picks[1] != start:
        return None
    if pair in variables_of(start) or expr.loads_in(*load.children):
        return None
    # Both elements are read if either is wanted: they share an aligned word.
    wanted = substitute(even | odd, {pair: column // 2})
    whole = emitter.load(Load(load.value, (start + column,), wanted))
    height, width = whole.shape
    halves = let("tl.split({}.reshape({}, {}, 2))", whole, height, width // 2)
    text = "tl.join({0}[{1}], {0}[{2}]).reshape({3})"
    moved = let(text, halves, *picks, whole.shape)
    if load.mask is wanted:
        return moved
    zero = let("tl.full((), 0, {}.dtype)", whole, shape=())
    return emitter.choose(emitter.of(load.mask), moved, zero)
