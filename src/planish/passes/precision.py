"""Give float32 products, convolutions and attention 16-bit operands. All else stays as it is.

A narrow operand is a copy, so whatever else uses the value, as a residual stream does, still has it
in float32, and so are sums and results. Weights are looked at here, and left alone if they do not
suit the type. An activation's copy checks each element instead.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from planish.disk import release_pages
from planish.errors import ExecutionError
from planish.ir import dims, expr
from planish.ir.analysis import weight_values
from planish.ir.dtypes import Array, DType
from planish.ir.evaluator import evaluate
from planish.ir.expr import Apply, Const, Expr, Fault, Load, Value
from planish.ir.graph import Graph, Map, Node
from planish.ir.precision import NARROWING, Precision
from planish.ir.reductions import Attend, Dot, anchor_of
from planish.ir.scalar import Op
from planish.ir.terms import rewrite
from planish.passes.exactness import counted_values, delicate_values
from planish.passes.matching import Matcher

_LEAST_SCALE = 1e-2


@dataclass(frozen=True)
class _Range:
    least_normal: float
    whole: float
    """Every whole number up to this is exact."""
    overflow: float
    """The least magnitude that rounds to infinity."""


_RANGES = {
    DType.float16: _Range(2.0**-14, 2.0**11, 2.0**16 - 2.0**4),
    DType.bfloat16: _Range(2.0**-126, 2.0**8, 2.0**128 - 2.0**119),
}


def narrow_products(graph: Graph, precision: Precision) -> Graph:
    return _Narrower(graph, precision, None).run()


class _Narrower:
    """Works on one graph, which may be nested in that of `outer`."""

    def __init__(self, graph: Graph, precision: Precision, outer: _Narrower | None) -> None:
        self.graph, self.precision, self.outer = graph, precision, outer
        known: dict[Value, Any] = dict.fromkeys(outer.weights if outer else graph.constants)
        self.weights: set[Value] = weight_values(replace(graph, constants=known))
        self.counted: set[Value] = counted_values(
            graph, self.weights, outer.counted if outer else set()
        )
        self.delicate = delicate_values(graph, self.weights)
        self.copies: dict[Value, Map] = {}
        self.suitable: dict[Value, bool] = outer.suitable if outer else {}

    def run(self) -> Graph:
        nodes: list[Node] = []
        for node in self.graph.nodes:
            placed = len(self.copies)
            changed = self._changed(node)
            nodes += [*islice(self.copies.values(), placed, None), changed]
        return self.graph.with_nodes(nodes)

    def _changed(self, node: Node) -> Node:
        if not isinstance(node, Map):
            return node.with_graphs(lambda inner: _Narrower(inner, self.precision, self).run())
        anchor = anchor_of(node.body)
        if anchor is None or node.output in self.weights or node.output in self.delicate:
            return node
        if anchor.precision is not DType.float32:
            return node
        new = self._attention(anchor) if isinstance(anchor, Attend) else self._product(anchor, node)
        return replace(node, body=rewrite(node.body, lambda x, _: new if x is anchor else None))

    def _product(self, dot: Dot, node: Map) -> Expr:
        _, rows, columns = dot.roles(dims.indices_in(node.axes))
        if dot.dtype is not DType.float32 or not columns or self._is_counted(dot.left):
            return dot
        if self.precision.activations and rows:
            narrow = self._narrowed(dot.left, dot.right)
            return Dot(dot.over, narrow[0], narrow[1], self.precision.dtype) if narrow else dot
        # The arithmetic is float32 either way, so all there is to gain is reading less.
        is_weight = isinstance(dot.right, Load) and dot.right.value in self.weights
        narrow = self._narrowed(dot.right) if is_weight else []
        return dot.rebuild([dot.left, *narrow]) if narrow else dot

    def _attention(self, attend: Attend) -> Expr:
        """Scores, masks and the softmax stay float32."""
        product, dtype = attend.product, self.precision.dtype
        (query, a), (key, b) = map(self._without_scale, product.children)
        narrow = self._narrowed(query, key, attend.value) if self.precision.activations else []
        if not narrow:
            return attend
        scaled = Dot(product.over, narrow[0], narrow[1], dtype) * (a * b)
        score = rewrite(attend.score, lambda x, _: scaled if x is product else None)
        return Attend(attend.over, score, narrow[2], dtype, attend.zero_nan)

    def _without_scale(self, x: Expr) -> tuple[Expr, float]:
        """Exporters scale query and key. Narrowed before that, the three can share one copy."""
        match Matcher(self.graph).behind(x):
            case Apply(op=Op.mul, operands=(Load() as bare, Const(value=scale))):
                return (bare, scale) if _LEAST_SCALE <= scale <= 1 else (x, 1.0)
        return x, 1.0

    def _is_counted(self, x: Expr) -> bool:
        return any(load.value in self.counted for load in expr.loads_in(x)[:1])

    def _narrowed(self, *operands: Expr) -> list[Expr]:
        """Return them all as loads of narrow copies, or none if one must stay wide."""
        loads = [x for x in operands if isinstance(x, Load) and self._may_narrow(x.value)]
        if len(loads) < len(operands):
            return []
        return [Load(self._copy_of(x.value), x.index, x.mask) for x in loads]

    def _may_narrow(self, value: Value) -> bool:
        if value in self.counted or value.dtype is not DType.float32:
            return False
        if value not in self.weights:
            return self._name(value) not in self.precision.wide
        if value not in self.suitable:
            self.suitable[value] = self._weight_suits(value)
        return self.suitable[value]

    def _weight_suits(self, value: Value) -> bool:
        try:
            array = self._evaluated(value)
        except ExecutionError:  # It is for a run to report, if it comes this way.
            return False
        suits = _suits(array, _RANGES[self.precision.dtype])
        release_pages(array)
        return suits

    def _evaluated(self, weight: Value) -> Array:
        graphs = [each.graph for each in self._chain()][::-1]
        if weight in graphs[0].constants:
            return graphs[0].constants[weight]
        nodes = [node for graph in graphs for node in graph.nodes if not node.binds_sizes]
        [array] = evaluate(Graph((), (), (weight,), graphs[0].constants).with_nodes(nodes), [])
        return array

    def _copy_of(self, value: Value) -> Value:
        """An activation is narrowed in the graph that makes it, so that no loop does it again."""
        is_weight = value in self.weights
        home = self if is_weight else self._home_of(value)
        if value not in home.copies:
            dtype, x = self.precision.dtype, expr.load(value, dims.axes(value.shape))
            copy = Value(dtype, value.shape)
            if is_weight:
                home.copies[value] = Map(copy, expr.cast(x, dtype))
            else:
                limit = self.precision.limit or _RANGES[dtype].overflow
                overflows = (abs(x) >= limit) & (abs(x) < math.inf)
                checked = expr.check(~overflows, x, Fault.overflow)
                home.copies[value] = Map(copy, checked, origins=(NARROWING + self._name(value),))
        return home.copies[value].output

    def _name(self, value: Value) -> str:
        """Return what the value is called in every graph of the model."""
        producer = self._home_of(value).graph.producers.get(value)
        return producer.origins[-1] if producer and producer.origins else value.name

    def _home_of(self, value: Value) -> _Narrower:
        homes = (x for x in self._chain() if value in x.graph.producers or value in x.graph.inputs)
        return next(homes)

    def _chain(self) -> Iterator[_Narrower]:
        """Yield this one and those around it, from the inside out."""
        yield self
        if self.outer:
            yield from self.outer._chain()


def _suits(weight: Array, limits: _Range) -> bool:
    """Tell whether rounding costs a weight no more than the last bits of each row and column."""
    if weight.size < 2:
        return False
    peaks = np.concatenate([_peaks(weight, axis) for axis in range(weight.ndim)])
    largest = peaks.max()
    if not largest < limits.overflow or ((peaks > 0) & (peaks < limits.least_normal)).any():
        return False
    # Large whole numbers are likely to be positions or indices.
    return bool(largest <= limits.whole or (weight != np.rint(weight)).any())


def _peaks(array: Array, axis: int) -> Array:
    """Return the largest magnitude at each index of an axis, with no copy of the array."""
    others = tuple(other for other in range(array.ndim) if other != axis)
    peaks: Array = np.maximum(array.max(others), -array.min(others))
    return peaks
