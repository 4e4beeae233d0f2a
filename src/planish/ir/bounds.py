"""Checks index bounds for the verifier: by a proof, or else by a search for a counterexample.

The search tries a few sets of sizes, and indices that are mostly at the ends of their ranges. It
leaves out what depends on a tensor's data, so it can miss a fault, but what it reports is one.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator

import numpy as np

from planish.ir import dims
from planish.ir.dims import Index, Symbol
from planish.ir.dtypes import Array
from planish.ir.evaluator import Elements, Evaluator
from planish.ir.expr import Load
from planish.ir.graph import Compute, Graph, Scatter, Segment
from planish.ir.terms import Term

_SIZES = ((1,), (6,), (67,), (4100,), (0, 1, 5), (2, 3, 17, 40), (1, 8, 33, 300, 2))
"""Each is a trial, in which a symbol takes one of the sizes. Many models need theirs equal."""
_POINTS, _POINTS_TO_CONFIRM = 48, 4096


class Bounds:
    """A graph is often built for only some sizes, and its guards are not part of it. So a fault
    counts only at sizes where the `original` graph meets its requirements and has none."""

    def __init__(self, original: Graph) -> None:
        self._original = original
        self._allowed: Array | None = None

    def fault_in(self, node: Compute) -> str | None:
        for access, axis, trials in _faults(node, _POINTS):
            if node.symbols:
                if self._allowed is None:
                    self._allowed = _allowed_trials(self._original)
                trials &= self._allowed
            if trials.any():
                sizes = {x: int(_sizes_of(x)[trials.argmax(), 0]) for x in node.symbols}
                index, size = access.index[axis], access.value.shape[axis]
                return f"{index} can be outside [0, {size})" + f" if {sizes}" * bool(sizes)
        return None


class _Samples(Elements):
    """Evaluates terms to arrays with a row for each trial, and a column for each point."""

    def __init__(self, points: int) -> None:
        super().__init__(Evaluator({}, {}), ())
        self._shape, self._random = (len(_SIZES), points), np.random.default_rng(0)

    def _evaluate(self, term: Term) -> object:
        if isinstance(term, Symbol):
            return _sizes_of(term)
        if isinstance(term, Index):
            share = self._random.uniform(-1, 2, self._shape).clip(0, 1)
            return np.rint(share * (self.of(term.extent) - 1)).astype(np.int64)
        return super()._evaluate(term)

    def anywhere(self, condition: Array) -> Array:
        """Tell for each trial whether a condition holds at some point."""
        return np.asarray(np.broadcast_to(condition, self._shape).any(axis=1))


def _sizes_of(symbol: Symbol) -> Array:
    number = zlib.crc32(symbol.name.encode())
    return np.array([[sizes[number % len(sizes)]] for sizes in _SIZES], np.int64)


def _faults(node: Compute, points: int) -> Iterator[tuple[Load, int, Array]]:
    """Yield each access and axis that goes out of bounds, and in which trials it does."""
    accesses = [*node.loads]
    if isinstance(node, Scatter):
        accesses.append(Load(node.output, node.target, node.mask))
    unproved = [
        (access, axis, index, size)
        for access in accesses
        for axis, (index, size) in enumerate(zip(access.index, access.value.shape, strict=True))
        if _is_static(index) and _is_static(access.mask) and not dims.within(index, size)
    ]
    if not unproved:
        return
    samples, runs = _Samples(points), np.array(True)
    for loop in (*dims.indices_in(node.axes), *node.loops):
        runs = runs & (samples.of(loop.extent) > 0)
    for access, axis, index, size in unproved:
        is_outside = (samples.of(index) < 0) | (samples.of(index) >= samples.of(size))
        trials = samples.anywhere(runs & samples.of(access.mask) & is_outside)
        if trials.any():
            yield access, axis, trials


def _is_static(term: Term | int) -> bool:
    return isinstance(term, int) or not (term.reads_memory or term.loops)


def _allowed_trials(graph: Graph) -> Array:
    samples, allowed = _Samples(1), np.ones(len(_SIZES), bool)
    for requirement in graph.requirements:
        allowed &= samples.anywhere(samples.of(requirement.condition))
    for node in graph.nodes:
        for nested in [Graph((), node.nodes, ())] if isinstance(node, Segment) else node.graphs:
            allowed &= _allowed_trials(nested)
        for size in (size for value in node.outputs for size in value.shape):
            allowed &= samples.anywhere(samples.of(size) >= 0)
        if isinstance(node, Compute):
            for _, _, trials in _faults(node, _POINTS_TO_CONFIRM):
                allowed &= ~trials
    return allowed
