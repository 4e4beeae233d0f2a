"""A pass that does a long reduction in two steps, where one would be narrow or strided.

The first step keeps some of the reduced indices as axes: the outermost, for parallelism, and a
short contiguous one, such as the channels of a group, so that it runs along memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from planish.backends.kernel import stride_in
from planish.backends.staging import Stager
from planish.ir import dims, expr, scalar
from planish.ir.dims import Dim, Index
from planish.ir.expr import Expr
from planish.ir.graph import Graph, Map
from planish.ir.reductions import Reduce, reductions_in
from planish.ir.terms import rewrite, substitute, walk

_SHORTEST_SPLIT = 256
_LONGEST_KEPT = 64
_CHUNK = 4096


def split_reductions(graph: Graph, enough_results: int) -> Graph:
    """`enough_results` is how many reductions along memory keep the device busy."""
    stager = Stager(graph)

    def split(node: Map) -> Map:
        found = reductions_in(node.body)
        axes = dims.indices_in(node.axes)
        if len(found) != 1 or not isinstance(whole := found[0], Reduce):
            return node
        if dims.estimate(whole.extent) < _SHORTEST_SPLIT or not whole.variables.issuperset(axes):
            return node
        new = _in_two_steps(stager, _without_divisions(whole), axes, enough_results)
        return replace(node, body=rewrite(node.body, lambda t, _: new if t is whole else None))

    return stager.rewritten(split)


def _without_divisions(whole: Reduce) -> Reduce:
    """Make two indices of one that is divided to index a reshaped tensor."""
    for term in walk(whole.body):
        if isinstance(term, dims.FloorDiv | dims.Mod) and isinstance(term.left, Index):
            index, (count, left_over) = term.left, dims.divide(term.left.extent, term.right)
            if index in whole.over and left_over == 0:
                high, low = dims.fresh_indices([count, term.right])
                over = [i for old in whole.over for i in ((high, low) if old is index else (old,))]
                body = substitute(whole.body, {index: high * term.right + low})
                return _without_divisions(Reduce(whole.op, dims.indices_in(over), body))
    return whole


def _in_two_steps(stager: Stager, whole: Reduce, axes: Sequence[Index], enough: int) -> Expr:
    stride = stride_in(whole.body, [*axes, *whole.over])
    over, axes = (
        sorted(whole.over, key=stride, reverse=True),
        sorted(axes, key=stride, reverse=True),
    )
    fine = [index for index in over if not axes or stride(index) < stride(axes[-1])]
    if len(fine) == len(over) or dims.estimate(dims.extent_of(fine)) > _LONGEST_KEPT:
        if dims.estimate(dims.extent_of(axes)) >= enough:
            return whole
        fine = []
    first, *rest = (index for index in over if index not in fine)
    body = whole.body
    if rest:
        kept: Dim = first
    elif dims.estimate(first.extent) >= 4 * _CHUNK or (
        fine and dims.estimate(first.extent) > _LONGEST_KEPT
    ):
        chunk = _LONGEST_KEPT if fine else _CHUNK
        kept, within = dims.fresh_indices([dims.ceildiv(first.extent, chunk), chunk])
        at, rest = kept * chunk + within, [*dims.indices_in([within])]
        nothing = scalar.identity(whole.op, whole.dtype)
        body = expr.branch(expr.less(at, first.extent), substitute(body, {first: at}), nothing)
    else:
        return whole
    coarse = [index for index in axes if stride(index) > stride(first)]
    order = [*coarse, kept, *(index for index in axes if index not in coarse), *fine]
    part = stager.staged(order, Reduce(whole.op, tuple(rest), body))
    return Reduce(whole.op, dims.indices_in([kept, *fine]), part)
