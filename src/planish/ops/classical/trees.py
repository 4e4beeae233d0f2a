"""Ensembles of decision trees. Every row walks down every tree."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from planish.errors import ModelError
from planish.ir import dims, expr, scalar
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import Array, DType
from planish.ir.expr import Expr, Value
from planish.ir.graph import Iterate
from planish.ir.reductions import reduce
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import float_dtype, require_rank


class Outcome(enum.IntFlag):
    """How a feature compares with a threshold."""

    less = 1
    equal = 2
    greater = 4
    missing = 8


_LESS, _EQUAL, _GREATER, _MISSING = map(int, Outcome)
"""Arithmetic on the flags themselves is slow, and a forest may have millions of forks."""


@dataclass(frozen=True)
class Fork:
    """An inner node. A row takes `then` on one of the `outcomes`. A child `~n` is leaf n."""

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
        """Return the depth of the deepest leaf, and check for missing nodes and cycles."""
        level = set(self.roots)
        for depth in range(len(self.forks) + 1):
            if any(not -self.leaves <= node < len(self.forks) for node in level):
                raise ModelError("a tree leads to a node that does not exist")
            forks = [self.forks[node] for node in level if node >= 0]
            if not forks:
                return depth
            level = {node for fork in forks for node in (fork.then, fork.otherwise)}
        raise ModelError("a tree has a cycle")


def predict(x: Tensor, forest: Forest, op: Op = Op.add) -> Tensor:
    """Combine by `op` the votes of the leaves that each row reaches. With no votes, give 0."""
    graph, dtype = x.graph, float_dtype(x).compute
    require_rank(x, 2, 2)
    if any(not (0 <= n < forest.leaves and 0 <= t < forest.targets) for n, t, _ in forest.votes):
        raise ModelError("a vote is for a leaf or a target that does not exist")
    forest.depth()  # It checks the links, before any fork is added.
    no_vote = scalar.identity(op, dtype)
    table = np.full((forest.leaves + 1, forest.targets), no_vote, dtype.numpy)
    if forest.votes:
        leaves, targets, weights = zip(*forest.votes, strict=True)
        scalar.NUMPY_FUNCTIONS[op].at(table, (leaves, targets), np.array(weights, dtype.numpy))
    forest = _with_interval_forks(forest)
    children = (child for fork in forest.forks for child in (fork.otherwise, fork.then))
    slots = np.array([*forest.roots, *children], np.int64)
    reached = _walk(x, forest, slots)
    votes = graph.weight(table[np.where(slots < 0, ~slots, -1)])

    def element(row: Dim, target: Dim) -> Expr:
        def vote(tree: Dim) -> Expr:
            return votes[expr.computed(reached[row, tree], len(slots)), target]

        result = reduce(op, reached.shape[1:], vote)
        return expr.select(expr.equal(result, no_vote), 0, result)

    return graph.map((x.shape[0], forest.targets), dtype, element)


def _with_interval_forks(forest: Forest) -> Forest:
    """Restate each fork so that a row goes `then` on one interval of numbers, and never on NaN."""
    forks, added = [], list[Fork]()
    for fork in forest.forks:
        outcomes, then, otherwise = int(fork.outcomes), fork.then, fork.otherwise
        if outcomes & _MISSING:
            outcomes, then, otherwise = ~outcomes & (_MISSING - 1), otherwise, then
        if outcomes == _LESS | _GREATER:
            added.append(Fork(fork.feature, fork.threshold, _GREATER, then, otherwise))
            outcomes, otherwise = _LESS, len(forest.forks) + len(added) - 1
        forks.append(Fork(fork.feature, fork.threshold, outcomes, then, otherwise))
    return replace(forest, forks=forks + added)


def _bound(thresholds: Array, outcomes: Array, side: int, end: float) -> Array:
    """Return the ends of the intervals on one side. NaN makes one empty."""
    inside = np.where(thresholds == -end, np.nan, np.nextafter(thresholds, -end))
    bounds = np.where(outcomes & side, end, np.where(outcomes & _EQUAL, thresholds, inside))
    return np.where(np.isnan(thresholds), np.nan, bounds).astype(thresholds.dtype)


def _walk(x: Tensor, forest: Forest, slots: Array) -> Tensor:
    """Return the slot of the leaf that each row reaches in each tree.

    `slots` has the node in each: the roots, and then the two children of each fork.
    """
    graph, shape = x.graph, (x.shape[0], len(forest.roots))
    if not forest.forks:
        return graph.map(shape, DType.int32, lambda _, tree: tree)
    least, most = (pick(fork.feature for fork in forest.forks) for pick in (min, max))
    fits = expr.at_most(0, least) & expr.less(most, x.shape[1])
    graph.require(fits, "the trees use features {} to {}, of {}", least, most, x.shape[1])

    # A leaf is a fork with an empty interval, whose first child is itself.
    forks, real = [*forest.forks, Fork(0, np.nan, 0, 0, 0)], x.dtype.compute
    word, places = DType[f"int{real.bits}"], np.maximum(slots, -1)
    thresholds = np.array([fork.threshold for fork in forks], real.numpy)[places]
    features, outcomes = np.array([(fork.feature, fork.outcomes) for fork in forks])[places].T
    lows, highs = (
        _bound(thresholds, outcomes, *end) for end in ((_LESS, -np.inf), (_GREATER, np.inf))
    )
    is_empty = np.isnan(lows) | np.isnan(highs)
    lows[is_empty] = highs[is_empty] = np.nan  # So that either end alone says so.
    first_children = np.where(slots < 0, np.arange(len(slots)), shape[1] + 2 * slots)
    fields = [features, first_children, lows.view(word.numpy), highs.view(word.numpy)]
    nodes = graph.weight(np.stack(fields, 1).astype(word.numpy))

    slot, row = Index(-1, len(slots)), dims.axes(shape)[0]
    value = x[row, expr.computed(nodes[slot, 0], x.shape[1])]
    low, high = (expr.bitcast(nodes[slot, field], real) for field in (2, 3))
    is_inside = value >= low if (lows > -np.inf).any() else value <= high
    if (lows > -np.inf).any() and (highs < np.inf).any():
        is_inside &= value <= high
    following = nodes[slot, 1] + expr.cast(is_inside, word)
    return graph.emit(Iterate(Value(word, shape), following, slot, max(forest.depth(), 1)))[0]
