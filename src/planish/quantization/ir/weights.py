"""Quantises the weights of a graph's matmuls and embeddings. It needs no data."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from planish.ir import dims, expr
from planish.ir.dims import Index
from planish.ir.dtypes import DType
from planish.ir.expr import Check, Computed, Expr, Load, Value
from planish.ir.graph import Graph, Map
from planish.ir.reductions import Dot, anchor_of
from planish.ir.terms import swapped, variables_of
from planish.numerics.quantized_weights import Quantized, RoundableDot
from planish.passes.exactness import integer_derived_values, rounding_sensitive_values
from planish.passes.simplify import simplify
from planish.quantization.ir import rounding
from planish.quantization.ir.rounding import Rounded
from planish.quantization.ir.schemes import SCHEMES
from planish.rewrite.driver import optimise
from planish.rewrite.rewriter import Rewriter, replace_loads

_BLOCK = 32
_LEAST_DEPTH = 16
_SMALL_SHARE = 0.08
"""In int4, the smallest matrices are int8 as long as they hold no more than this of the weights.

They are routers, and the K and V projections of grouped heads, where an error costs the most.
"""
_END_SHARE = 1 / 8
"""So are the down projections in this much of either end, which make a model's huge activations."""
_ROWS_PER_COLUMN, _NARROWEST_TABLE = 4, 129
"""The shape of a vocabulary's table, and not of one of positions or of rotary angles."""


def quantize_weights(graph: Graph, scheme: str) -> Graph:
    """Return the graph with its weights rounded, and warn if it has none that can be."""
    graph = optimise(graph, [simplify, partial(_quantize, dtype=SCHEMES[scheme])])
    maps = list(_maps_in(graph))
    stored = {*graph.constants, *(x.output for x in maps)}
    is_quantized = any(x.dtype.bits <= 8 and x.dtype is not DType.bool for x in stored)
    if not is_quantized and any(anchor_of(x.body) is not None for x in maps):
        warnings.warn(
            f"quantize={scheme!r} changes nothing in a graph that has no matmul with constant "
            "weights; convolutions, and weights that are inputs, keep their type",
            stacklevel=1,
        )
    return graph


def _maps_in(graph: Graph) -> Iterator[Map]:
    for node in graph.nodes:
        yield from [node] if isinstance(node, Map) else ()
        for inner in node.graphs:
            yield from _maps_in(inner)


class _Operand(NamedTuple):
    """A weight, as a matmul's sum reads it."""

    total: Dot
    element: Expr
    """Its right operand, with any choice of an expert spelled out."""
    load: Load
    axis: int | None
    """That of the weight along which the sum runs, if it is just one."""

    @property
    def size(self) -> int:
        return dims.estimate(self.load.value.size)


def _quantize(graph: Graph, dtype: DType) -> Graph:
    quantizer = _Quantizer(graph, dtype)
    return quantizer.replace_maps(quantizer.changed)


class _Quantizer(Rewriter):
    def __init__(self, graph: Graph, dtype: DType) -> None:
        super().__init__(graph)
        self._dtype, self._rounded = dtype, dict[tuple[Value, int], Rounded]()
        self._exact = integer_derived_values(graph, self.weights, set())
        spared = self.weights | rounding_sensitive_values(graph, self.weights)
        maps = [x for x in graph.nodes if isinstance(x, Map) and x.output not in spared]
        self._operands = {x.output: found for x in maps if (found := self._operand(x))}
        by_rows = {x.load.value for x in self._operands.values() if x.axis == 1}
        self._tables = {
            load.value
            for node in maps
            for load in node.loads
            if self._is_row(load) and (load.value in by_rows or _is_vocabulary(load.value))
        }
        self._heads = self._tables | _output_layers(self._operands)
        inner = {x.load.value: x for x in self._operands.values()}
        matrices = [x for value, x in inner.items() if value not in self._heads]
        self._sensitive = _smallest(matrices) | _down_projections_at_the_ends(matrices)

    def changed(self, node: Map) -> Map | None:
        if (operand := self._operands.get(node.output)) is not None:
            node = replace(node, body=swapped(node.body, operand.total, self._sum(operand, node)))
        elif type(dot := node.body) is Dot and self._is_quantized_alike(dot.right):
            node = replace(node, body=RoundableDot(dot.over, dot.left, dot.right, dot.precision))
        if self._tables.isdisjoint(node.inputs) or node.output in self.weights:
            return node

        def row(load: Load) -> Expr | None:
            is_wanted = load.value in self._tables and self._is_row(load)
            return self._dequantized(load, 1, DType.int8) if is_wanted else None

        return replace_loads(node, row)

    # Finding weights

    def _is_float_weight(self, load: Load) -> bool:
        """Weights that the model dequantises itself are left as they are."""
        if load.value not in self.weights or load.dtype is not DType.float32:
            return False
        is_static = isinstance(load.value.size, int)
        whole = expr.load(load.value, dims.axes(load.value.shape))
        return is_static and load.value.dtype.bits >= 16 and not Quantized.of(whole, self.behind)

    def _is_quantized_alike(self, weight: Expr) -> bool:
        """Tell whether the model has quantised it, to integers or to floats as was asked."""
        is_weight = self.weights.issuperset(x.value for x in expr.loads_in(weight)[:1])
        found = Quantized.of(weight, self.behind) if is_weight else None
        return found is not None and found.codes.value.dtype.is_float == self._dtype.is_float

    def _is_row(self, load: Load) -> bool:
        is_picked = len(load.index) == 2 and isinstance(load.index[0], Computed)
        return is_picked and not expr.loads_in(load.index[1]) and self._is_float_weight(load)

    def _operand(self, node: Map) -> _Operand | None:
        total = anchor_of(node.body)
        if not (isinstance(total, Dot) and total.roles(dims.indices_in(node.axes)).columns):
            return None
        left, factor = total.children
        is_stored = isinstance(factor, Load) and factor.value in self.weights
        element = factor if is_stored else self.behind(factor)
        load = element.result if isinstance(element, Check) else element
        if len(total.over) > 1 or not (isinstance(load, Load) and self._is_float_weight(load)):
            return None
        [depth] = total.over
        if dims.estimate(depth.extent) < _LEAST_DEPTH:
            return None
        if not self._exact.isdisjoint(x.value for x in expr.loads_in(left)[:1]):
            return None
        places = [axis for axis, i in enumerate(load.index) if depth in variables_of(i)]
        if len(places) == 1 and load.index[places[0]] is depth:
            return _Operand(total, element, load, places[0])
        is_view = is_stored and all(isinstance(x, Index) for x in load.variables)
        return _Operand(total, element, load, None) if places and is_view else None

    # Rounding them

    def _sum(self, operand: _Operand, node: Map) -> Expr:
        total, element, load, axis = operand
        is_head = load.value in self._heads
        is_int8 = is_head or (self._dtype is DType.uint4 and load.value in self._sensitive)
        dtype = DType.int8 if is_int8 else self._dtype
        if axis is None:
            order = [i for i in (*dims.indices_in(node.axes), *total.over) if i in load.variables]
            copy = self.store(order, load, load.value.dtype)
            weight = self._dequantized(Load(copy, tuple(order), expr.TRUE), len(order) - 1, dtype)
        else:
            weight = swapped(element, load, self._dequantized(load, axis, dtype))
        # An output layer's input has outliers that 8 bits would lose its other channels to.
        return (Dot if is_head else RoundableDot)(total.over, total.left, weight, total.precision)

    def _dequantized(self, load: Load, axis: int, dtype: DType) -> Expr:
        weight = load.value
        if (weight, axis) not in self._rounded:
            self._rounded[weight, axis] = (
                rounding.in_blocks(self, weight, axis, _BLOCK, dtype, DType.bfloat16)
                if dtype is DType.uint4
                else rounding.per_channel(self, weight, axis, dtype)
            )
        return self._rounded[weight, axis].at(load.index, load.mask)


def _is_vocabulary(table: Value) -> bool:
    rows, width = map(dims.estimate, table.shape)
    return width >= _NARROWEST_TABLE and rows >= _ROWS_PER_COLUMN * width


def _output_layers(operands: Mapping[Value, _Operand]) -> set[Value]:
    """The last matmul gives a vocabulary's logits if it is far wider than deep, and the largest."""
    if len(operands) < 2:
        return set()
    *others, last = operands.values()
    if any(x.size >= last.size for x in others if len(x.load.value.shape) == 2):
        return set()
    is_wide = last.size >= _ROWS_PER_COLUMN * dims.estimate(last.total.extent) ** 2
    return {last.load.value} if is_wide else set()


def _smallest(matrices: Sequence[_Operand]) -> set[Value]:
    """Matrices of one size are all taken, or none."""
    budget, limit = _SMALL_SHARE * sum(x.size for x in matrices), 0
    for size, count in sorted(Counter(x.size for x in matrices).items()):
        if (budget := budget - size * count) >= 0:
            limit = size
    return {x.load.value for x in matrices if x.size <= limit}


def _down_projections_at_the_ends(matrices: Sequence[_Operand]) -> set[Value]:
    """A down projection is at least twice as deep as it is wide."""
    share = _END_SHARE * sum(x.size for x in matrices)
    return {
        x.load.value
        for order in (matrices, matrices[::-1])
        for x, reach in zip(order, accumulate(x.size for x in order), strict=True)
        if reach <= share and dims.estimate(x.total.extent) ** 2 >= 2 * x.size
    }
