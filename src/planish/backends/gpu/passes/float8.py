"""Quantises the activations of a matmul with float8 weights by row, for float8 tensor cores."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from planish.ir import dims, expr
from planish.ir.dims import Index
from planish.ir.dtypes import DType
from planish.ir.expr import Const, Expr, Value
from planish.ir.graph import Graph, Map
from planish.ir.reductions import Dot, anchor_of, reduce
from planish.ir.scalar import Op
from planish.ir.terms import substitute, swapped
from planish.numerics.quantized_weights import Quantized, RoundableDot
from planish.rewrite.rewriter import Rewriter

_TYPE, _LARGEST = DType.float8_e4m3fn, 448
_LEAST_SCALE = 1e-30
_MOST_ROWS_BOUND_BY_MEMORY = 16
"""So few rows wait for the weights to be read, whatever multiplies them."""


def quantize_activations(graph: Graph, float8: Collection[DType]) -> Graph:
    """`float8` is what the tensor cores take. Every other `RoundableDot` becomes a plain `Dot`."""
    rewriter = _ActivationQuantizer(graph)

    def changed(node: Map) -> Map | None:
        dot = anchor_of(node.body)
        if not isinstance(dot, RoundableDot):
            return None
        new = rewriter.in_float8(dot, dims.indices_in(node.axes), node) if _TYPE in float8 else None
        plain = Dot(dot.over, dot.left, dot.right, dot.precision)
        return replace(node, body=swapped(node.body, dot, plain if new is None else new))

    return rewriter.replace_maps(changed)


class _ActivationQuantizer(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._quantized: dict[object, tuple[Value, Value]] = {}

    def in_float8(self, dot: Dot, axes: tuple[Index, ...], node: Map) -> Expr | None:
        weight, (batch, rows, _), [depth] = Quantized.of(dot.right), dot.roles(axes), dot.over
        if weight is None or weight.codes.value.dtype is not _TYPE or weight.table or batch:
            return None
        has_zero = not (isinstance(weight.zero, Const) and weight.zero.value == 0)
        if has_zero or depth in weight.scale.variables:
            return None
        if dims.at_most(dims.extent_of(rows), _MOST_ROWS_BOUND_BY_MEMORY):
            return None
        codes, scales = self._by_row(dot.left, rows, depth)
        left = expr.load(codes, [*rows, depth])
        # Each step is a map of its own, which is the form in which siblings are merged.
        sums = self.staged(node.axes, Dot(dot.over, left, weight.codes, _TYPE))
        return self.staged(node.axes, sums * weight.scale) * expr.load(scales, rows)

    def _by_row(self, x: Expr, rows: tuple[Index, ...], depth: Index) -> tuple[Value, Value]:
        """Return the quantised rows and their scales, which matmuls with one input share."""
        key = substitute(x, {depth: Index(-1, depth.extent)}), rows
        if key not in self._quantized:
            peak = reduce(Op.max, [depth.extent], lambda k: abs(substitute(x, {depth: k})))
            # A clamp would count as a test, and have every 16-bit value before it rounded.
            scales = self.store(rows, peak / _LARGEST + _LEAST_SCALE, DType.float32)
            steps = expr.clip(x * (1 / expr.load(scales, rows)), -_LARGEST, _LARGEST)
            self._quantized[key] = (
                self.store([*rows, depth], expr.cast(steps, _TYPE), _TYPE),
                scales,
            )
        return self._quantized[key]
