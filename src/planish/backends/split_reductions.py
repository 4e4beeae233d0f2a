"""Splits a long reduction in two steps, where one would have little parallelism or be strided.

The first step keeps some of the reduced indices as axes: the outermost, for parallelism, and a
short contiguous one, such as the channels of a group, so that it runs along memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from planish.backends.kernel import stride_in
from planish.ir import dims, expr, row_major, scalar
from planish.ir.dims import Dim, Index
from planish.ir.expr import Expr
from planish.ir.graph import Graph, Map
from planish.ir.reductions import Reduce, anchor_of, reductions_in
from planish.ir.terms import Term, Visit, rewrite, substitute, walk, with_children
from planish.rewrite.rewriter import Rewriter

_SHORTEST_SPLIT = 256
_LONG_SIZE = 4096
"""What a symbolic size is taken for: splitting a short reduction costs little."""
_LONGEST_KEPT = 64
_CHUNK = 4096
_SHORTEST_STAGED = 4 * _CHUNK


def split_reductions(graph: Graph, enough_results: int) -> Graph:
    """`enough_results` is how many reductions along memory keep the device busy."""
    rewriter = Rewriter(graph)

    def split(node: Map) -> Map:
        axes = dims.indices_in(node.axes)
        is_nested = any(child.loops for x in reductions_in(node.body) for child in x.children)

        def rule(term: Term, visit: Visit) -> Any:
            if not isinstance(term, Reduce):
                return None if term.loops else term
            whole = with_children(term, [visit(term.body)])
            if dims.estimate(whole.extent, _LONG_SIZE) < _SHORTEST_SPLIT:
                return whole
            if whole.body.loops:
                return _in_memory_order(whole)
            own = [index for index in axes if index in whole.variables]
            if len(own) < len(dims.indices_in(whole.variables)):
                return whole
            if is_nested and dims.at_most(_SHORTEST_STAGED, whole.extent):
                # Such as an argmax over a vocabulary, or the reductions around it could not split.
                steps = _in_two_steps(rewriter, whole, own, enough_results)
                if steps is not whole:
                    return rewriter.staged(own, steps)
            if len(own) == len(axes):
                return _in_two_steps(rewriter, _without_divisions(whole), own, enough_results)
            if axes[-1] not in own:
                return _in_memory_order(whole)
            # Here the kernel would walk down the columns of its data, for each statistic in turn.
            return rewriter.staged(own, _in_two_steps(rewriter, whole, own, enough_results))

        if not node.body.loops or anchor_of(node.body) is not None:
            return node
        return replace(node, body=rewrite(node.body, rule))

    return rewriter.replace_maps(split)


def _without_divisions(whole: Reduce) -> Reduce:
    over, [body] = split_divided(whole.over, [whole.body])
    return Reduce(whole.op, over, body)


def _in_memory_order(whole: Reduce) -> Reduce:
    """A norm over a flattened image would gather its elements, if the channels are last."""
    last = whole.over[-1]
    offsets = (row_major.flatten(x.index, x.value.shape) for x in expr.loads_in(whole.body))
    is_regular = all(dims.stride_along(dims.recombine(at), last) is not None for at in offsets)
    return whole if is_regular else _without_divisions(whole)


def split_divided(
    indices: Sequence[Index], terms: Sequence[Any], shortest: int = 1
) -> tuple[tuple[Index, ...], Sequence[Any]]:
    """Make two loops of one whose index is divided, as that of a reshaped or tiled tensor is.

    The innermost loop stays at least `shortest`.
    """
    for term in walk(*terms):
        if isinstance(term, dims.FloorDiv | dims.Mod) and term.left in indices:
            index = indices[indices.index(term.left)]
            count, left_over = dims.divide(index.extent, term.right)
            if left_over == 0 and (
                index is not indices[-1] or dims.estimate(term.right) >= shortest
            ):
                high, low = dims.fresh_indices([count, term.right])
                new = [i for old in indices for i in ((high, low) if old is index else (old,))]
                terms = [substitute(each, {index: high * term.right + low}) for each in terms]
                return split_divided(dims.indices_in(new), terms, shortest)
    return tuple(indices), terms


def _in_two_steps(rewriter: Rewriter, whole: Reduce, axes: Sequence[Index], enough: int) -> Expr:
    stride = stride_in(whole.body, [*axes, *whole.over])
    over = sorted(whole.over, key=stride, reverse=True)
    axes = sorted(axes, key=stride, reverse=True)
    fine = [index for index in over if not axes or stride(index) < stride(axes[-1])]
    along_memory = len(fine) == len(over) or dims.estimate(dims.extent_of(fine)) > _LONGEST_KEPT
    if along_memory and dims.estimate(dims.extent_of(axes)) >= enough:
        return whole
    fine, chunk = ([], _CHUNK) if along_memory else (fine, _LONGEST_KEPT)
    first, *rest = (index for index in over if index not in fine)
    body = whole.body
    if rest:
        kept: list[Dim] = [first]
        # The first may be a batch of one.
        while along_memory and dims.estimate(dims.extent_of(rest[1:]), 1) >= _SHORTEST_SPLIT:
            kept.append(rest.pop(0))
    elif dims.estimate(first.extent, _LONG_SIZE) >= 4 * chunk:
        *kept, within = dims.fresh_indices([dims.ceildiv(first.extent, chunk), chunk])
        at, rest = kept[0] * chunk + within, [*dims.indices_in([within])]
        nothing = scalar.identity(whole.op, whole.dtype)
        body = expr.branch(expr.less(at, first.extent), substitute(body, {first: at}), nothing)
    else:
        return whole
    coarse = [index for index in axes if stride(index) > stride(first)]
    order = [*coarse, *kept, *(index for index in axes if index not in coarse), *fine]
    part = rewriter.staged(order, Reduce(whole.op, tuple(rest), body))
    return Reduce(whole.op, dims.indices_in([*kept, *fine]), part)
