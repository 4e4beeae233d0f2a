"""Skips the rows that nothing reads, such as all but one token in a classifier's last layer.

Nodes are visited last to first, so trimming one node lets its producers be trimmed too.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from planish.ir import dims, expr
from planish.ir.dims import Dim, Index
from planish.ir.expr import Expr, Load, Value
from planish.ir.graph import Compute, Graph, Map, Node
from planish.ir.terms import substitute, variables_of
from planish.rewrite.analysis import has_checks
from planish.rewrite.rewriter import Rewriter

_MANY_ROWS = 256


class _Span(NamedTuple):
    start: Dim
    length: Dim
    step: Dim = 1


def trim_unread(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    whole = rewriter.pinned | rewriter.weights
    loads: dict[Value, list[Load]] = defaultdict(list)
    nodes: list[Node] = []
    for node in reversed(graph.nodes):
        if isinstance(node, Map) and node.output not in whole and loads[node.output]:
            shape = node.output.shape
            spans = [_read(loads[node.output], axis, size) for axis, size in enumerate(shape)]
            if tuple(span.length for span in spans) != shape and not has_checks(node.body):
                original, node = node.output, _part(node, spans)
                rewriter.redirect(original, partial(_load_of_part, node.output, spans))
        if isinstance(node, Compute):
            for load in node.loads:
                loads[load.value].append(load)
        nodes.append(node)
    return rewriter.with_nodes(reversed(nodes))


def _read(loads: list[Load], axis: int, size: Dim) -> _Span:
    """Return the part of an axis to compute: all of it, unless every load reads the same part."""
    span, *others = {_span(load.index[axis], size) for load in loads}
    if span is None or others or not _is_worth_it(span, size):
        return _Span(0, size)
    if not variables_of(*span) <= variables_of(size):  # Other sizes may not be known yet.
        return _Span(0, size)
    # Loads that are masked, or whose loops are empty, may name elements that do not exist.
    is_an_end = span.length == dims.minimum(size, 1) and span.start in (0, size - 1)
    last = span.start + (span.length - 1) * span.step
    is_inside = dims.is_nonnegative(span.start) and dims.at_most(last + 1, size)
    return span if is_an_end or is_inside else _Span(0, size)


def _is_worth_it(span: _Span, size: Dim) -> bool:
    """A small saving may cost more, in matmuls that no longer merge or fill their tiles."""
    kept, whole = dims.estimate(span.length), dims.estimate(size)
    is_fixed = isinstance(size, int) and span.step == 1
    return 2 * kept <= whole or (is_fixed and whole - kept >= _MANY_ROWS)


def _span(position: Dim, size: Dim) -> _Span | None:
    if not isinstance(position, int) and position.reads_memory:
        return None
    match dims.indices_in(variables_of(position)):
        case ():
            return _Span(position, dims.minimum(size, 1))
        case (index,):
            # One token of each sequence is every so many rows, where PyTorch has flattened them.
            step = dims.stride_along(position, index)
            if step is not None and dims.at_most(1, step):
                return _Span(position - index * step, index.extent, step)
    return None


def _part(node: Map, spans: list[_Span]) -> Map:
    output = replace(node.output, shape=tuple(span.length for span in spans))
    places = zip(node.axes, dims.axes(output.shape), spans, strict=True)
    moves = {old: x.start + new * x.step for old, new, x in places if isinstance(old, Index)}
    return replace(node, output=output, body=substitute(node.body, moves))


def _load_of_part(part: Value, spans: list[_Span], load: Load) -> Expr:
    index = [(i - x.start) // x.step for i, x in zip(load.index, spans, strict=True)]
    return expr.load(part, index, load.mask)
