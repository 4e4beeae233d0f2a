"""Decoders of the tree ensembles of ai.onnx.ml."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from planish.errors import ModelError
from planish.frontends.onnx.registry import operator
from planish.frontends.onnx.scores import ML, TRANSFORMS, best_label, either, rows_of, transformed
from planish.ir.dtypes import Array, DType
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import choice
from planish.ops.classical import estimators, trees
from planish.ops.classical.trees import Forest, Fork, Outcome
from planish.ops.core import elementwise

_MODES = {
    "BRANCH_LEQ": Outcome.less | Outcome.equal,
    "BRANCH_LT": Outcome.less,
    "BRANCH_GTE": Outcome.greater | Outcome.equal,
    "BRANCH_GT": Outcome.greater,
    "BRANCH_EQ": Outcome.equal,
    "BRANCH_NEQ": ~Outcome.equal,
}
_AGGREGATES = {"AVERAGE": Op.add, "SUM": Op.add, "MIN": Op.min, "MAX": Op.max}
_MEMBER = len(_MODES)
"""Modes and aggregates are in the order of their numbers, and this is the next mode's."""


def _named(what: str, number: int, choices: Mapping[str, object]) -> str:
    return choice(what, number, dict(enumerate(choices)))


def _scores(x: Tensor, forest: Forest, aggregate: str, base: Sequence[float] = ()) -> Tensor:
    x = rows_of(x, DType.float64 if x.dtype is DType.float64 else DType.float32)
    scores = trees.predict(x, forest, choice("aggregate_function", aggregate, _AGGREGATES))
    if aggregate == "AVERAGE":
        scores = elementwise.pointwise(lambda total: total / len(forest.roots), scores)
    return elementwise.apply(Op.add, scores, x.graph.constant(base, x.dtype)) if base else scores


@operator("TreeEnsemble", since=5, domain=ML)
def tree_ensemble(
    x: Tensor,
    *,
    leaf_targetids: Sequence[int],
    leaf_weights: Array,
    nodes_falseleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_featureids: Sequence[int],
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_trueleafs: Sequence[int],
    nodes_truenodeids: Sequence[int],
    tree_roots: Sequence[int],
    n_targets: int,
    aggregate_function: int = 1,
    membership_values: Array | None = None,
    nodes_hitrates: Array | None = None,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    post_transform: int = 0,
) -> Tensor:
    members = iter(() if membership_values is None else membership_values.tolist())
    forks: list[Fork] = []
    tests: list[Fork] = []
    for feature, split, mode, missing, then, otherwise in zip(
        nodes_featureids,
        nodes_splits.tolist(),
        nodes_modes.tolist(),
        nodes_missing_value_tracks_true or [0] * len(nodes_featureids),
        _children(nodes_truenodeids, nodes_trueleafs),
        _children(nodes_falsenodeids, nodes_falseleafs),
        strict=True,
    ):
        outcomes = 0 if mode == _MEMBER else _MODES[_named("mode", mode, _MODES)]
        # A set becomes a chain of tests for equality, which go after the model's own forks.
        for member in takewhile(lambda m: not math.isnan(m), members) if mode == _MEMBER else ():
            tests.append(Fork(feature, member, Outcome.equal, then, otherwise))
            otherwise = len(nodes_featureids) + len(tests) - 1
        forks.append(Fork(feature, split, outcomes | Outcome.missing * missing, then, otherwise))
    leaves = len(leaf_targetids)
    votes = list(zip(range(leaves), leaf_targetids, leaf_weights.tolist(), strict=True))
    forest = Forest(tree_roots, forks + tests, leaves, votes, n_targets)
    scores = _scores(x, forest, _named("aggregate_function", aggregate_function, _AGGREGATES))
    scores = transformed(scores, _named("post_transform", post_transform, TRANSFORMS))
    return elementwise.cast(scores, x.dtype)


def _children(places: Sequence[int], are_leaves: Sequence[int]) -> list[int]:
    return [~place if is_leaf else place for place, is_leaf in zip(places, are_leaves, strict=True)]


@operator("TreeEnsembleRegressor", domain=ML)
def tree_ensemble_regressor(
    x: Tensor,
    *,
    n_targets: int,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **lists: Any,
) -> Tensor:
    forest, base = _listed_forest(lists, "target", n_targets)
    scores = transformed(_scores(x, forest, aggregate_function, base), post_transform)
    return elementwise.cast(scores, DType.float32)


@operator("TreeEnsembleClassifier", domain=ML)
def tree_ensemble_classifier(
    x: Tensor,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **lists: Any,
) -> list[Tensor]:
    """With two classes and votes for only one, the votes are the second class's score."""
    labels = either(classlabels_int64s, classlabels_strings)
    forest, base = _listed_forest(lists, "class", len(labels))
    if len(labels) == 2 and len({target for _, target, _ in forest.votes}) == 1:
        votes = [(leaf, 0, weight) for leaf, _, weight in forest.votes]
        are_shares = post_transform in ("NONE", "PROBIT") and all(v[2] >= 0 for v in votes)
        score = _scores(x, replace(forest, votes=votes, targets=1), "SUM", base[-1:])
        scores = estimators.two_sided(score, total=are_shares)
    else:
        scores = _scores(x, forest, "SUM", base)
    probabilities = elementwise.cast(transformed(scores, post_transform), DType.float32)
    return [best_label(scores, labels), probabilities]


def _listed_forest(
    attributes: Mapping[str, Any], voted: str, targets: int
) -> tuple[Forest, list[float]]:
    """Read the older, list-based format, whose nodes have tree and node ids, and base values."""
    unread = {name.removesuffix("_as_tensor"): list(each) for name, each in attributes.items()}

    def lists(prefix: str, *names: str) -> list[tuple[Any, ...]]:
        return list(zip(*(unread.pop(f"{prefix}_{name}", []) for name in names), strict=True))

    unread.setdefault("nodes_missing_value_tracks_true", [0] * len(unread["nodes_modes"]))
    numbers: dict[tuple[int, int], int] = {}
    counts = {True: 0, False: 0}
    ids = lists("nodes", "treeids", "nodeids", "modes")
    for tree, node, mode in ids:
        is_leaf = mode == "LEAF"
        numbers[tree, node] = ~counts[is_leaf] if is_leaf else counts[is_leaf]
        counts[is_leaf] += 1
    fields = "featureids", "values", "missing_value_tracks_true", "truenodeids", "falsenodeids"
    forks = [
        Fork(
            feature,
            value,
            choice("mode", mode, _MODES) | Outcome.missing * missing,
            *(numbers.get((tree, child), len(ids)) for child in children),
        )
        for (tree, _, mode), (feature, value, missing, *children) in zip(
            ids, lists("nodes", *fields), strict=True
        )
        if mode != "LEAF"
    ]
    roots: dict[int, int] = {}
    for (tree, _), number in numbers.items():
        roots.setdefault(tree, number)
    votes = [
        (~numbers[tree, node], target, weight)
        for tree, node, target, weight in lists(voted, "treeids", "nodeids", "ids", "weights")
        if numbers[tree, node] < 0
    ]
    for name in unread.keys() - {"base_values", "nodes_hitrates"}:
        raise ModelError(f"attribute {name!r} is not supported")
    forest = Forest([*roots.values()], forks, counts[True], votes, targets)
    return forest, unread.get("base_values", [])
