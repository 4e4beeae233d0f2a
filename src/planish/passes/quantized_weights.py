"""Keeps weights quantised in memory, by having their users dequantise them as they load.

A matmul's right operand becomes the expression that `numerics/quantized_weights.py` describes,
and so does a gather from a quantised table.
"""

from __future__ import annotations

from dataclasses import replace

from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Load, loads_in
from planish.ir.graph import Graph, Map
from planish.ir.reductions import Dot, Roles
from planish.numerics import narrow
from planish.numerics.quantized_weights import Quantized
from planish.rewrite.experts import with_weights
from planish.rewrite.rewriter import Rewriter, replace_loads

_FEWEST_SHARERS = 4
"""With a scale for fewer values than this, quantised weights are no smaller than floats."""


def keep_weights_quantized(graph: Graph) -> Graph:
    if not any(value.dtype.bits <= 8 for value in (*graph.constants, *graph.producers)):
        return graph
    rewriter = _QuantizedWeightRewriter(graph)
    return rewriter.replace_maps(rewriter.dequantizing)


class _QuantizedWeightRewriter(Rewriter):
    def dequantizing(self, node: Map) -> Map | None:
        if node.output in self.weights:
            return None
        return self._with_matmul(node) if node.body.loops else self._with_gathers(node)

    def _quantized(self, x: Expr) -> Quantized | None:
        if not self.is_weight(x):
            return None
        found = Quantized.of(x, self.behind)
        if found is None:
            return None
        most = dims.estimate(found.codes.value.size) // _FEWEST_SHARERS
        shared = loads_in(found.zero, found.scale)
        return found if all(dims.estimate(x.value.size) <= most for x in shared) else None

    def _with_matmul(self, node: Map) -> Map:
        dot = node.body
        if not isinstance(dot, Dot) or len(dot.over) != 1:
            return node

        def dequantizing(dot: Dot, roles: Roles) -> Expr | None:
            found = self._quantized(dot.right) if roles.columns else None
            return None if found is None else dot.rebuild([dot.left, found.element])

        body = with_weights(self, dot, dims.indices_in(node.axes), dequantizing)
        return node if body is None else replace(node, body=body)

    def _with_gathers(self, node: Map) -> Map:
        def is_gather(load: Load) -> bool:
            sources = {inner.value for inner in loads_in(*load.index)}
            return load.value in self.weights and not sources <= self.weights

        def dequantized(load: Load) -> Expr | None:
            if not is_gather(load):
                return None
            found = self._quantized(expr.load(load.value, dims.axes(load.value.shape)))
            return None if found is None else Map(load.value, found.element).inlined(load)

        def unpacked(load: Load) -> Expr | None:
            is_narrow = load.value.dtype.bits in (2, 4)
            return self._from_bytes(load) if is_narrow and is_gather(load) else None

        return replace_loads(replace_loads(node, dequantized), unpacked)

    def _from_bytes(self, load: Load) -> Expr:
        """A 2-bit or 4-bit element takes a whole byte in the IR, so read it from a packed copy."""
        table, bits = load.value, load.value.dtype.bits
        per_byte = 8 // bits
        *row, byte = dims.axes((*table.shape[:-1], dims.ceildiv(table.shape[-1], per_byte)))

        def field(place: int) -> Expr:
            at: Dim = byte * per_byte + place
            code = expr.load(table, [*row, at], expr.less(at, table.shape[-1]))
            return narrow.to_bits(code, table.dtype) << place * bits

        packed = self.store(
            [*row, byte], sum(map(field, range(1, per_byte)), field(0)), DType.uint8
        )
        *row, at = load.index
        whole = expr.load(packed, [*row, dims.floordiv(at, per_byte)], load.mask)
        code = (whole >> dims.mod(at, per_byte) * bits) & ((1 << bits) - 1)
        return narrow.from_bits(code, table.dtype)
