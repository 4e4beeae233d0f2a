"""The reference evaluator, which defines every primitive in NumPy.

It is the oracle for passes and back ends, and finds the few values that decide a graph's
structure. It is never the way a model runs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from planish.errors import ExecutionError
from planish.ir import dims, row_major, scalar
from planish.ir.dims import Index, Symbol
from planish.ir.dtypes import Array, DType
from planish.ir.expr import (
    TRUE,
    Apply,
    Bitcast,
    Cast,
    Check,
    Computed,
    Const,
    Expr,
    Load,
    Position,
    Select,
)
from planish.ir.graph import Compute, Graph, Iterate, Map, Scan, Scatter, Segment, Sort, Suppress
from planish.ir.interpreter import Interpreter
from planish.ir.reductions import Attend, Dot, Reduce
from planish.ir.scalar import Op
from planish.ir.terms import Term

_DIM_OPS = {
    dims.FloorDiv: np.floor_divide,
    dims.Mod: np.mod,
    dims.Min: np.minimum,
    dims.Max: np.maximum,
}


def evaluate(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    evaluator = Evaluator(dict(graph.constants), {})
    return evaluator.run(graph, inputs)


class Evaluator(Interpreter):
    def compute(self, node: Compute | Segment) -> None:
        for step in node.nodes if isinstance(node, Segment) else [node]:
            with np.errstate(all="ignore"):
                result = self._compute(step)
                self.tensors[step.output] = result.astype(step.output.dtype.numpy, order="C")

    def _compute(self, node: Compute) -> Array:
        shape = [dims.evaluate(dim, self.sizes) for dim in node.output.shape]
        if 0 in shape:
            return np.empty(shape, node.output.dtype.compute.numpy)
        elements = Elements(self, node.origins)
        if isinstance(node, Iterate):
            return self._iterate(node, shape)
        if isinstance(node, Suppress):
            pairs = elements.dense(node.body, (*dims.indices_in(node.axes), node.earlier))
            rows = pairs.reshape(-1, shape[-1], shape[-1])
            return np.array([_suppressed(row, node.descending) for row in rows]).reshape(shape)
        body = elements.dense(node.body, dims.indices_in(node.axes)).reshape(shape)
        match node:
            case Map():
                return body
            case Scan():
                terms = body.astype(node.accumulator.numpy)
                running: Array = scalar.NUMPY_FUNCTIONS[node.op].accumulate(terms, node.axis)
                return running
            case Sort(descending=False):
                return np.argsort(body, node.axis, kind="stable")
            case Sort():
                order = np.argsort(np.flip(body, node.axis), node.axis, kind="stable")
                return shape[node.axis] - 1 - np.flip(order, node.axis)
            case Scatter():
                return self._scatter(node, body.copy(), elements)
        raise NotImplementedError(type(node).__name__)

    def _iterate(self, node: Iterate, shape: Sequence[int]) -> Array:
        axes, states = dims.indices_in(node.axes), np.broadcast_to(np.arange(shape[-1]), shape)
        for _ in range(node.steps):
            elements = Elements(self, node.origins)
            elements.axis_of = {index: place - len(axes) for place, index in enumerate(axes)}
            elements.done[node.state] = states.reshape([*map(elements.extent, axes)])
            states = elements.dense(node.body, axes).reshape(shape).astype(np.int64)
        return states

    def _scatter(self, node: Scatter, result: Array, elements: Elements) -> Array:
        if any(elements.extent(index) == 0 for index in node.over):
            return result
        offset = row_major.flatten(node.target, node.output.shape)
        mask, offsets, updates = (
            elements.dense(term, node.over).ravel() for term in (node.mask, offset, node.update)
        )
        if node.op is None:
            result.reshape(-1)[offsets[mask]] = updates[mask]
        else:
            scalar.NUMPY_FUNCTIONS[node.op].at(result.reshape(-1), offsets[mask], updates[mask])
        return result


def _suppressed(pairs: Array, descending: bool) -> list[int]:
    keys, taken = pairs.diagonal(), list[int]()
    for position in np.argsort(-keys if descending else keys, kind="stable").tolist():
        if not np.isnan(pairs[position, [position, *taken]]).any():
            taken.append(position)
    return taken + [-1] * (len(keys) - len(taken))


class Elements:
    """Evaluates terms for every index at once: each index has an array axis of its own."""

    def __init__(self, state: Evaluator, origins: Sequence[str]) -> None:
        self.state = state
        self.origins = origins
        self.axis_of: dict[Index, int] = {}
        self.done: dict[Term, Array] = {}

    def extent(self, index: Index) -> int:
        return max(dims.evaluate(index.extent, self.state.sizes), 0)

    def axis(self, index: Index) -> int:
        """Axes count from the end, as broadcasting does."""
        return self.axis_of.setdefault(index, -1 - len(self.axis_of))

    def of(self, term: Any) -> Array:
        if isinstance(term, int):
            return np.array(term, np.int64)
        if term not in self.done:
            self.done[term] = np.asarray(self._evaluate(term))
        return self.done[term]

    def dense(self, term: Any, order: Sequence[Index]) -> Array:
        """Return the term's values with exactly one axis for each index of `order`."""
        axes = [self.axis(index) for index in order]
        array = self.of(term)
        array = array.reshape((1,) * (len(self.axis_of) - array.ndim) + array.shape)
        array = np.moveaxis(array, axes, range(len(axes)))
        array = array.reshape(array.shape[: len(axes)])
        return np.broadcast_to(array, [self.extent(index) for index in order])

    def spread(self, array: Array, order: Sequence[Index]) -> Array:
        """The inverse of `dense`."""
        axes = [self.axis(index) for index in order]
        array = array.reshape(array.shape + (1,) * (len(self.axis_of) - array.ndim))
        return np.moveaxis(array, range(len(axes)), axes)

    def _evaluate(self, term: Term) -> Any:
        match term:
            case Symbol():
                return np.int64(self.state.sizes[term])
            case Index():
                return self.spread(np.arange(self.extent(term)), [term])
            case dims.Sum():
                return sum(
                    math.prod(map(self.of, atoms), start=np.int64(scale))
                    for atoms, scale in term.terms
                )
            case dims.Binary():
                with np.errstate(all="ignore"):
                    return _DIM_OPS[type(term)](self.of(term.left), self.of(term.right))
            case Position() | Computed():
                return self.of(term.children[0])
            case Const():
                return term.array
            case Load():
                return self._load(term).astype(term.dtype.numpy, copy=False)
            case Apply():
                return scalar.compute(term.op, *map(self.of, term.operands))
            case Select():
                return np.where(*map(self.of, term.children))
            case Cast():
                return scalar.convert(self.of(term.operand), term.to)
            case Bitcast():
                return self.of(term.operand).view(term.dtype.numpy)
            case Check():
                if not self.of(term.ok).all():
                    raise ExecutionError(term.fault.describe(self.origins))
                return self.of(term.result)
            case Reduce():
                return self._reduce(term)
            case Dot():
                return self._dot(term)
            case Attend():
                return self.of(term.spelled_out())
        raise NotImplementedError(type(term).__name__)

    def _load(self, load: Load) -> Array:
        array = self.state.tensors[load.value]
        if load.mask is TRUE and load.index == dims.axes(load.value.shape) and array.size:
            order = dims.indices_in(load.index)
            return self.spread(array.reshape([self.extent(index) for index in order]), order)
        mask = self.of(load.mask)
        index = [np.where(mask, self.of(i), 0) for i in load.index]
        if array.size == 0:
            return np.zeros(np.broadcast_shapes(*(i.shape for i in index)), array.dtype)
        if any((i < 0).any() for i in index):
            raise IndexError(f"a negative index into {load.value}")
        return np.where(mask, array[tuple(index)], np.zeros((), array.dtype))

    def _free(self, term: Expr) -> list[Index]:
        return sorted(dims.indices_in(term.variables), key=self.axis)

    def _reduce(self, term: Reduce) -> Array:
        kept = self._free(term)
        body = self.dense(term.body, [*kept, *term.over])
        accumulator = DType.float64 if term.dtype.is_float and term.op is Op.add else term.dtype
        result = scalar.NUMPY_FUNCTIONS[term.op].reduce(
            body,
            axis=tuple(range(len(kept), body.ndim)),
            dtype=accumulator.numpy,
            initial=scalar.identity(term.op, term.dtype),
        )
        return self.spread(np.asarray(result, term.dtype.numpy), kept)

    def _dot(self, term: Dot) -> Array:
        batch, rows, columns = term.roles(self._free(term))

        def matrices(operand: Expr, *groups: Sequence[Index]) -> Array:
            array = self.dense(operand, [index for group in groups for index in group])
            return array.reshape([math.prod(map(self.extent, group)) for group in groups])

        left = matrices(term.left, batch, rows, term.over)
        right = matrices(term.right, batch, term.over, columns)
        order = [*batch, *rows, *columns]
        return self.spread((left @ right).reshape([self.extent(i) for i in order]), order)
