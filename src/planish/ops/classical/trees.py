"""Ensembles of decision trees. Every row walks every tree, one level at a time."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from planish.errors import ModelError
from planish.ir import expr, scalar
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.reductions import reduce
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import float_dtype, require_rank
from planish.ops.core import control

_LEVELS_PER_TRIP = 8


class Outcome(enum.IntFlag):
    """How a feature compares with a threshold."""

    less = 1
    equal = 2
    greater = 4
    missing = 8


@dataclass(frozen=True)
class Fork:
    """A row goes `then` on one of the `outcomes`. A way is a fork's place, or ~ that of a leaf."""

    feature: int
    threshold: float
    outcomes: int
    then: int
    otherwise: int


@dataclass(frozen=True)
class Forest:
    roots: Sequence[int]
    forks: Sequence[Fork]
    leaves: int
    votes: Sequence[tuple[int, int, float]]
    """Each is a leaf, a target and a weight."""
    targets: int

    def depth(self) -> int:
        """Return the most forks on a way from a root to a leaf, and check that all are there."""
        level = set(self.roots)
        for depth in range(len(self.forks) + 1):
            if any(not -self.leaves <= way < len(self.forks) for way in level):
                raise ModelError("a tree leads to a node that does not exist")
            forks = [self.forks[way] for way in level if way >= 0]
            if not forks:
                return depth
            level = {way for fork in forks for way in (fork.then, fork.otherwise)}
        raise ModelError("a tree has a cycle")


def predict(x: Tensor, forest: Forest, op: Op = Op.add) -> Tensor:
    """Combine by `op` the votes of the leaves that each row reaches. With no votes, give 0."""
    graph, dtype = x.graph, float_dtype(x).compute
    require_rank(x, 2, 2)
    if any(not (0 <= n < forest.leaves and 0 <= t < forest.targets) for n, t, _ in forest.votes):
        raise ModelError("a vote is for a leaf or a target that does not exist")
    no_vote = scalar.identity(op, dtype)
    table = np.full((forest.leaves, forest.targets), no_vote, dtype.numpy)
    for leaf, target, weight in forest.votes:
        table[leaf, target] = scalar.NUMPY_FUNCTIONS[op](table[leaf, target], weight)
    votes, ways = graph.weight(table), _walk(x, forest)

    def element(row: Dim, target: Dim) -> Expr:
        def vote(tree: Dim) -> Expr:
            return votes[expr.computed(-1 - ways[row, tree], forest.leaves), target]

        result = reduce(op, ways.shape[1:], vote)
        return expr.select(expr.equal(result, no_vote), 0, result)

    return graph.map((x.shape[0], forest.targets), dtype, element)


def _walk(x: Tensor, forest: Forest) -> Tensor:
    """Return the way to the leaf that each row reaches in each tree."""
    graph, forks, depth = x.graph, forest.forks, forest.depth()
    roots = graph.weight(np.array(forest.roots, np.int32))
    ways = graph.map((x.shape[0], len(forest.roots)), DType.int32, lambda _, tree: roots[tree])
    if depth == 0:
        return ways
    least, most = (pick(fork.feature for fork in forks) for pick in (min, max))
    fits = expr.at_most(0, least) & expr.less(most, x.shape[1])
    graph.require(fits, "the trees use features {} to {}, of {}", least, most, x.shape[1])
    thresholds = graph.weight(np.array([fork.threshold for fork in forks], x.dtype.compute.numpy))
    fields = graph.weight(
        np.array([(f.feature, f.outcomes, f.then, f.otherwise) for f in forks], np.int32)
    )

    def onwards(way: Expr, row: Dim) -> Expr:
        at = expr.computed(expr.maximum(way, 0), len(forks))
        feature, outcomes, then, otherwise = (fields[at, field] for field in range(4))
        value, threshold = x[row, expr.computed(feature, x.shape[1])], thresholds[at]
        outcome = expr.as_expr(Outcome.missing, DType.int32)
        outcome = expr.select(value < threshold, Outcome.less, outcome)
        outcome = expr.select(value > threshold, Outcome.greater, outcome)
        outcome = expr.select(expr.equal(value, threshold), Outcome.equal, outcome)
        return expr.select(way < 0, way, expr.select((outcomes & outcome) > 0, then, otherwise))

    def descend(_: Dim, ways: Tensor) -> control.Step:
        for _level in range(min(depth, _LEVELS_PER_TRIP)):
            ways = graph.map(
                ways.shape, ways.dtype, lambda row, tree: onwards(ways[row, tree], row)
            )
        return control.Step([ways])

    return control.loop(graph, math.ceil(depth / _LEVELS_PER_TRIP), [ways], descend)[0][0]
