"""Implements `precision=`: gives float32 matmuls, convolutions and attention 16-bit operands.

A 16-bit operand is a copy, so other users of the value, such as a residual stream, still read
float32. Sums and results stay float32 too. A weight that does not fit the type is left alone. An
activation is not known yet, so its copy checks each element for overflow.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from planish.errors import ExecutionError
from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ir.dtypes import Array, DType
from planish.ir.evaluator import evaluate
from planish.ir.expr import TRUE, Const, Expr, Fault, Load, Value
from planish.ir.graph import Graph, Map, Node
from planish.ir.reductions import Attend, Dot, anchor_of, reduce
from planish.ir.scalar import Op
from planish.ir.terms import swapped, variables_of
from planish.numerics.precision import NARROWING, Precision, saturated
from planish.numerics.quantized_weights import Quantized
from planish.passes.exactness import integer_derived_values, rounding_sensitive_values
from planish.passes.fit import RANGES, Fit
from planish.rewrite.driver import whole_program
from planish.rewrite.rewriter import Rewriter
from planish.rewrite.uses import Uses
from planish.system.disk import release_pages

_FEWEST_ROWS_FOR_COPY = 64
"""On a CPU, fewer do not repay narrowing a weight that is fed anew on each call."""
_RAISED_PEAK = 2.0**14
_LEAST_PEAK = 2.0**-100
"""Keeps the unit of a column of zeros a normal float32."""


@whole_program
def narrow_matmuls(graph: Graph, precision: Precision | None) -> Graph:
    if precision is None or precision.is_tf32:
        return graph
    return _Narrower(graph, precision, None).run()


class _Narrower(Rewriter):
    """Works on one graph, which may be nested in that of `outer`."""

    def __init__(self, graph: Graph, precision: Precision, outer: _Narrower | None) -> None:
        super().__init__(graph)
        self.precision, self.outer = precision, outer
        if outer is not None:
            self.weights = Uses(replace(graph, outer_weights=frozenset(outer.weights))).weights
        self.from_integers: set[Value] = integer_derived_values(
            graph, self.weights, outer.from_integers if outer else set()
        )
        self.sensitive = rounding_sensitive_values(graph, self.weights)
        self.fits: dict[Value, Fit] = outer.fits if outer else {}

    def run(self) -> Graph:
        return self.replace_nodes(Node, self._changed)

    def _changed(self, node: Node) -> Node:
        if not isinstance(node, Map):
            return node.with_graphs(lambda inner: _Narrower(inner, self.precision, self).run())
        anchor = anchor_of(node.body)
        if anchor is None or node.output in self.weights or node.output in self.sensitive:
            return node
        if anchor.precision is not DType.float32 or anchor.dtype is not DType.float32:
            return node
        new = self._attention(anchor) if isinstance(anchor, Attend) else self._matmul(anchor, node)
        return replace(node, body=swapped(node.body, anchor, new))

    def _matmul(self, dot: Dot, node: Map) -> Expr:
        left, right, dtype = dot.left, dot.right, self.precision.dtype
        _, rows, columns = dot.roles(dims.indices_in(node.axes))
        if (
            self.precision.activations
            and rows
            and columns
            and self._fit_of_quantized(right) is Fit.good
        ):
            is_narrow = self._fit(left) is Fit.good
            return Dot(dot.over, self._narrowed(left), right, dtype) if is_narrow else dot
        if not (columns and isinstance(right, Load)) or self._is_integral(left):
            return dot
        is_fed = right.value in self.graph.inputs
        is_tall = dims.at_most(_FEWEST_ROWS_FOR_COPY, dims.extent_of(rows))
        if self.precision.saturates and is_fed and not is_tall:
            return dot
        if not (self.precision.activations and rows):
            # The arithmetic is float32 either way, so all there is to gain is reading less.
            pays = right.value in self.weights and self._fit(right) is Fit.good
            return dot.rebuild([left, self._narrowed(right)]) if pays else dot
        if self._fit(left) is not Fit.good:
            return dot
        if self._fit(right) is Fit.good:
            return Dot(dot.over, self._narrowed(left), self._narrowed(right), dtype)
        underflows = self._fit(right) is Fit.underflows and dtype is DType.float16
        return self._with_rescaled_columns(dot, right) if underflows else dot

    def _with_rescaled_columns(self, dot: Dot, weight: Load) -> Expr:
        """Scale each column to near the top of float16's range, and its sums back down.

        Pruned networks are full of channels near zero. What underflows now is too small for any
        float16 activation to bring out.
        """
        used = [set(dims.indices_in(variables_of(i))) for i in weight.index]
        summed = [axis for axis, by in enumerate(used) if not by.isdisjoint(dot.over)]
        if weight.mask is not TRUE or not all(used[axis] <= set(dot.over) for axis in summed):
            return dot
        value, axes = weight.value, dims.axes(weight.value.shape)

        def with_summed(index: dims.Shape, *items: Dim) -> dims.Shape:
            replaced = dict(zip(summed, items, strict=True))
            return tuple(replaced.get(axis, i) for axis, i in enumerate(index))

        def magnitude(*at: Dim) -> Expr:
            return abs(expr.load(value, with_summed(axes, *at)))

        peak = reduce(Op.max, [value.shape[axis] for axis in summed], magnitude)
        columns = with_summed(axes, *[0] * len(summed))
        units = self.store(columns, expr.maximum(peak, _LEAST_PEAK) / _RAISED_PEAK, DType.float32)

        def unit(index: dims.Shape) -> Expr:
            return expr.load(units, with_summed(index, *[0] * len(summed)))

        raised = self.store(axes, expr.load(value, axes) / unit(axes), DType.float16)
        left, right = self._narrowed(dot.left), expr.load(raised, weight.index)
        return Dot(dot.over, left, right, DType.float16) * unit(weight.index)

    def _attention(self, attend: Attend) -> Expr:
        """Scores, masks and the softmax stay float32."""
        product, dtype = attend.product, self.precision.dtype
        (query, a), (key, b) = map(self.without_scale, product.children)
        fits = (self._fit(x) is Fit.good for x in (query, key, attend.value))
        if not (self.precision.activations and all(fits)):
            return attend
        scaled = Dot(product.over, self._narrowed(query), self._narrowed(key), dtype) * (a * b)
        score = swapped(attend.score, product, scaled)
        return Attend(attend.over, score, self._narrowed(attend.value), dtype, attend.zeroed)

    # Which operands may be narrowed

    def _is_integral(self, x: Expr) -> bool:
        return any(load.value in self.from_integers for load in expr.loads_in(x)[:1])

    def _fit(self, x: Expr) -> Fit:
        if not isinstance(x, Load) or x.value.dtype is not DType.float32 or self._is_integral(x):
            return Fit.bad
        if x.value not in self.weights:
            return Fit.bad if self._name(x.value) in self.precision.wide else Fit.good
        if x.value not in self.fits:
            self.fits[x.value] = self._fit_of_weight(x.value)
        return self.fits[x.value]

    def _fit_of_weight(self, weight: Value) -> Fit:
        try:
            array = self._evaluated(weight)
        except ExecutionError:  # The run will report it, if it takes this branch.
            return Fit.bad
        fit = RANGES[self.precision.dtype].fit_of(array)
        release_pages(array)
        return fit

    def _fit_of_quantized(self, x: Expr) -> Fit:
        """A quantised weight is rounded as it is decoded. Its scales tell how large it can be."""
        found = Quantized.of(x)
        if found is None or not self.is_weight(x):
            return Fit.bad

        def magnitudes(parameter: Expr) -> Array:
            if isinstance(parameter, Const):
                return np.abs(parameter.array)
            return np.abs(self._evaluated(expr.loads_in(parameter)[0].value).astype(np.float32))

        dtype = found.codes.value.dtype
        codes = np.arange(1 << dtype.bits, dtype=np.uint8).view(dtype.numpy)
        try:
            table = codes if found.table is None else self._evaluated(found.table)
            levels = np.abs(table.astype(np.float32))
            reach = levels[np.isfinite(levels)].max() + magnitudes(found.zero).max()
            peaks = magnitudes(found.scale) * reach
        except ExecutionError:
            return Fit.bad
        return RANGES[self.precision.dtype].fit_of(np.stack([peaks, -peaks]))

    def _evaluated(self, weight: Value) -> Array:
        graphs = [each.graph for each in self._chain()][::-1]
        if weight in graphs[0].constants:
            return graphs[0].constants[weight]
        nodes = [node for graph in graphs for node in graph.nodes if not node.binds_sizes]
        [array] = evaluate(Graph((), (), (weight,), graphs[0].constants).with_nodes(nodes), [])
        return array

    # Copies

    def _narrowed(self, operand: Expr) -> Expr:
        """An activation is narrowed in the graph that makes it, so that no loop does it again."""
        assert isinstance(operand, Load)
        value, dtype = operand.value, self.precision.dtype
        axes = dims.axes(value.shape)
        x = expr.load(value, axes)
        if value in self.weights:
            copy = self.store(axes, expr.cast(x, dtype), dtype)
        elif self.precision.saturates:
            copy = self._home_of(value).store(axes, saturated(x, dtype), dtype)
        else:
            limit = self.precision.limit or RANGES[dtype].overflow
            checked = expr.check(~((abs(x) >= limit) & (abs(x) < math.inf)), x, Fault.overflow)
            origin = NARROWING + self._name(value)
            copy = self._home_of(value).store(axes, checked, dtype, (origin,))
        return Load(copy, operand.index, operand.mask)

    def _name(self, value: Value) -> str:
        """Return a name for the value that is the same in every variant of the program."""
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
