"""Derives from attention's masks the range of keys that each query sees.

Comparisons of the key's position are solved for the key. Any other mask is scanned by a kernel of
its own, which all the layers that use the mask share.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from planish.ir import dims, expr
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import (
    FALSE,
    TRUE,
    Apply,
    Cast,
    Check,
    Const,
    Expr,
    Load,
    Position,
    Select,
    Value,
)
from planish.ir.graph import Append, Graph, Map, Scatter
from planish.ir.reductions import Attend, Dot, Reduce, anchor_of
from planish.ir.scalar import Op
from planish.ir.terms import Term, Visit, rewrite, substitute, swapped, walk
from planish.rewrite.analysis import cost_of, has_checks
from planish.rewrite.rewriter import Rewriter

_FEWEST_KEYS_SCANNED = 512
_MOST_COST_OF_MASK = 24
_MOST_STEPS_BACK = 10
_SAFE_GAP = 2.0**100
"""No difference of scores makes up for a fill that is this low."""
_LOWEST = float(np.finfo(np.float32).min)


def derive_key_ranges(graph: Graph) -> Graph:
    return _derive(graph, {attend: _hiding_gap(attend) for attend in _attends(graph)})


def derive_cache_ranges(graph: Graph) -> Graph:
    """Only for KV caches of a fixed size. Most of their slots are unused, and may hold anything."""
    caches: set[Value] = set()
    for node in graph.nodes:
        if isinstance(node, Scatter) and not isinstance(node, Append):
            if isinstance(node.body, Load) and node.body.value in graph.inputs:
                caches.add(node.output)
        elif isinstance(node, Map) and not node.body.loops and not caches.isdisjoint(node.inputs):
            caches.add(node.output)
    cached = (x for x in _attends(graph) if any(y.value in caches for y in expr.loads_in(x.value)))
    return _derive(graph, dict.fromkeys(cached, _SAFE_GAP))


def _attends(graph: Graph) -> Iterator[Attend]:
    anchors = (anchor_of(node.body) for node in graph.nodes if isinstance(node, Map))
    return (anchor for anchor in anchors if isinstance(anchor, Attend))


def _derive(graph: Graph, gaps: Mapping[Attend, float]) -> Graph:
    if not gaps:
        return graph
    deriver = _Deriver(graph, gaps)
    return deriver.replace_maps(deriver.changed)


def _hiding_gap(attend: Attend) -> float:
    """A finite fill hides a key if it is this far below the highest bias of its row.

    For cuDNN, PyTorch fills with -65504 in bfloat16 too.
    """
    return 2.0**15 if attend.precision.bits == 16 else 2.0**29


class _Deriver(Rewriter):
    def __init__(self, graph: Graph, gaps: Mapping[Attend, float]) -> None:
        super().__init__(graph)
        self._gaps, self._gap = gaps, max(gaps.values())
        self._scanning: dict[Dim, tuple[Index, Index]] = {}
        """The indices of a scan, by its count of keys. Equal masks must give equal scans."""

    def changed(self, node: Map) -> Map | None:
        anchor, axes = anchor_of(node.body), dims.indices_in(node.axes)
        if isinstance(anchor, Attend) and anchor in self._gaps and not anchor.bounds:
            new = self._ranged(anchor, axes)
            return None if new is None else replace(node, body=swapped(node.body, anchor, new))
        match node.body:
            case Apply(op=Op.eq, operands=(Reduce(op=Op.max) as peak, Const(value=fill))):
                is_masked = self._is_empty(peak, axes) if fill == -math.inf else None
                return None if is_masked is None else replace(node, body=is_masked)
        return None

    def _is_empty(self, peak: Reduce, axes: tuple[Index, ...]) -> Expr | None:
        """PyTorch and ONNX zero the rows that see no key. A row's range tells which those are."""
        key, *others = peak.over
        if others or peak.dtype is not DType.float32:
            return None
        bias = self._expanded_if_cheap(peak.body, key)
        first, stop, rest = _solved(bias, bias, key, -math.inf)
        if not _is_zero(rest):
            if not self._is_worth_scanning(rest, key, self._gap):
                return None
            first, stop, _ = self._scanned(bias, key, axes, self._gap)
        return stop <= first

    def _ranged(self, attend: Attend, axes: tuple[Index, ...]) -> Attend | None:
        [key], gap = attend.over, self._gaps[attend]
        score = self._expanded_if_cheap(attend.score, key)
        plain, bias = _split(score, -gap)
        if key not in bias.variables:
            return None
        if key in swapped(plain, attend.product, expr.const(0, plain.dtype)).variables:
            gap = math.inf  # What is left of the score may hide keys too.

        # A finite fill hides a key only from a query that sees another.
        first, stop, rest = _solved(bias, bias, key, -gap)
        if _is_zero(rest) and expr.less(first, stop) is TRUE:
            return attend.within(first, stop, plain)
        first, stop, rest = _solved(bias, bias, key, -math.inf)
        if _is_zero(rest):
            return attend.within(first, stop, plain)
        if self._is_worth_scanning(rest, key, gap):
            first, stop, is_clear = self._scanned(bias, key, axes, gap)
            return attend.within(first, stop, expr.select(is_clear, plain, score))
        return None if rest is bias else attend.within(*_solved(bias, score, key, -math.inf))

    def _is_worth_scanning(self, bias: Expr, key: Index, gap: float) -> bool:
        is_long = not dims.at_most(key.extent + 1, _FEWEST_KEYS_SCANNED)
        return is_long and self._may_hide(bias, key, -gap, _MOST_STEPS_BACK)

    def _expanded_if_cheap(self, x: Expr, key: Index) -> Expr:
        expanded = self._expanded(x, key, _MOST_STEPS_BACK)
        return expanded if cost_of(expanded) - cost_of(x) <= _MOST_COST_OF_MASK else x

    def _expanded(self, x: Expr, key: Index, steps: int) -> Expr:
        """Inline arithmetic on positions, and the maps that combine masks."""

        def rule(term: Term, _: Visit) -> Any:
            if isinstance(term, Dot) or not term.reads_memory:
                return term
            if not isinstance(term, Load):
                return None
            inner = self.behind(term)
            if inner is term or steps == 0 or inner.loops or has_checks(inner):
                return term
            inner = _with_constants_cast(self._expanded(inner, key, steps - 1))
            if key not in term.variables:
                return term if inner.reads_memory else inner
            is_arithmetic = all(key not in load.variables for load in expr.loads_in(inner))
            return inner if is_arithmetic or len(dims.indices_in(term.variables)) > 1 else term

        return rewrite(x, rule)

    def _may_hide(self, x: Expr, key: Index, fill: float, steps: int) -> bool:
        """Tell a mask from a bias that the model computes, such as ALiBi, which is not scanned."""
        if any(isinstance(term, Const) and _is_at_most(term, fill) for term in walk(x)):
            return True
        # A scalar may be a fill.
        floats = (load for load in expr.loads_in(x) if load.dtype.is_float)
        loads = [load for load in floats if key in load.variables or not load.variables]
        return any(
            inner is load
            or (steps and not inner.loops and self._may_hide(inner, key, fill, steps - 1))
            for load, inner in zip(loads, map(self.behind, loads), strict=True)
        )

    def _scanned(self, bias: Expr, key: Index, axes: tuple[Index, ...], gap: float) -> list[Expr]:
        """Return each row's first key, its stop, and whether the bias is zero between them."""
        if key.extent not in self._scanning:
            a, b = dims.indices_in(dims.fresh_indices([key.extent] * 2))
            self._scanning[key.extent] = a, b
        first, stop, is_clear = _row_facts(bias, key, *self._scanning[key.extent], gap)
        count = expr.as_expr(key.extent, DType.int32)
        rows, which = [index for index in axes if index in bias.variables], Index(-1, 3)
        # With no keys at all, the reductions give their identities.
        facts = expr.select(expr.equal(which, 1), expr.maximum(stop, 0), is_clear)
        facts = expr.select(expr.equal(which, 0), expr.minimum(first, count), facts)
        table = self.store([*rows, which], facts, DType.int32)
        found = [expr.load(table, [*rows, number]) for number in range(3)]
        return [*(expr.cast(x, DType.int64) for x in found[:2]), found[2] > 0]


def _row_facts(bias: Expr, key: Index, at: Index, other: Index, gap: float) -> list[Expr]:
    """A row of equal finite fills keeps all its keys, and one of -inf keeps none."""
    match bias:
        case Apply(op=Op.add, operands=(Const(value=0), mask)):
            bias = mask
    place, count = (expr.as_expr(x, DType.int32) for x in (at, key.extent))
    peak, bias = (
        Reduce(Op.max, (other,), substitute(bias, {key: other})),
        substitute(bias, {key: at}),
    )
    is_seen, is_zero = ~(bias < expr.maximum(peak - gap, _LOWEST)), expr.equal(bias, 0)
    is_plain, may_be_filled = peak <= 0, False
    match bias:
        case Select(then=Const(value=0), otherwise=Const(value=fill)) if fill <= -gap:
            # With only two values it needs no peak, and so takes one pass.
            is_seen = is_zero = bias.condition
            is_plain, may_be_filled = TRUE, fill > -math.inf
    zeros = Reduce(Op.add, (at,), expr.cast(is_zero, DType.int32))
    is_filled = expr.equal(zeros, 0) if may_be_filled else FALSE
    first = expr.select(is_filled, 0, Reduce(Op.min, (at,), expr.select(is_seen, place, count)))
    stop = expr.select(is_filled, count, Reduce(Op.max, (at,), expr.select(is_seen, place + 1, 0)))
    return [first, stop, expr.cast(is_plain & (stop - first <= zeros), DType.int32)]


def _with_constants_cast(x: Expr) -> Expr:
    match x:
        case Cast(operand=Select(condition=condition, then=Const() as a, otherwise=Const() as b)):
            return expr.select(condition, expr.cast(a, x.to), expr.cast(b, x.to))
    return x


def _split(score: Expr, fill: float) -> tuple[Expr, Expr]:
    """Return the score without its masks and biases, and what they make of a score of zero."""
    [inner, *more] = [x for x in score.children if x.loops] or [score]
    others = [x for x in score.children if x is not inner]
    is_mask = is_pointwise = False
    match score:
        case Select(condition=condition):
            is_mask = condition is not inner and _is_at_most(others[-1], fill)
        case Apply(op=Op.add):
            is_mask = True
        case Apply(op=Op.sub):
            is_mask = inner is score.children[0]
        case Apply(op=Op.max):
            is_pointwise = _is_at_most(others[0], fill) if others else False
        case Apply(op=Op.mul | Op.div, operands=(_, Const(value=scale))):
            is_pointwise = 0 < scale < math.inf
        case Cast():
            is_pointwise = score.to.is_float and inner.dtype.is_float
    if more or not (is_mask or is_pointwise):
        return score, expr.const(0, score.dtype)
    plain, bias = _split(inner, fill)
    return plain if is_mask else swapped(score, inner, plain), _with(score, inner, bias)


def _with(x: Expr, old: Expr, new: Expr) -> Expr:
    changed: Expr = x.rebuild([new if child is old else child for child in x.children])
    return changed


def _is_zero(x: Expr) -> bool:
    return isinstance(x, Const) and x.value == 0


def _is_at_most(x: Expr, fill: float) -> bool:
    match x:
        case Const():
            return bool(x.value <= fill)
        case Cast() | Apply(op=Op.add):
            return any(_is_at_most(child, -math.inf) for child in x.children)
    return False


def _solved(bias: Expr, x: Expr, key: Index, fill: float) -> tuple[Expr, Expr, Expr]:
    """Return the keys outside which a bias is at most `fill`, and what `x` is inside them."""
    first, stop = expr.position(0), expr.position(key.extent)
    for comparison, is_upper, limit in _comparisons(bias, key):
        for outside, inside in (FALSE, TRUE), (TRUE, FALSE):
            if _is_at_most(_assuming(bias, comparison, outside), fill):
                # The limit is clipped before 1 is added, since it may be the largest integer.
                edge = expr.clip(limit, -1, key.extent - 1) + 1
                if is_upper == (inside is TRUE):
                    stop = expr.minimum(stop, edge)
                else:
                    first = expr.maximum(first, edge)
                x = _assuming(x, comparison, inside)
                break
    return first, stop, x


def _assuming(x: Expr, comparison: Expr, truth: Expr) -> Expr:
    """Loads and checks keep their masks: a schedule may evaluate them just outside the range."""

    def rule(term: Term, _: Visit) -> Any:
        return truth if term is comparison else term if isinstance(term, Load | Check) else None

    return rewrite(x, rule)


def _comparisons(x: Expr, key: Index) -> Iterator[tuple[Expr, bool, Expr]]:
    """Yield each comparison that means `key <= limit` (with True) or `key > limit` (with False)."""
    for term in walk(x, enter=lambda term: key in term.variables and not isinstance(term, Load)):
        if isinstance(term, Apply) and term.op in (Op.lt, Op.le):
            left, right = (_linear(side, key) for side in term.operands)
            if left is None or right is None:
                continue
            if left[0] - right[0] == 1:
                yield term, True, right[1] - left[1] - int(term.op is Op.lt)
            elif left[0] - right[0] == -1:
                yield term, False, left[1] - right[1] - int(term.op is Op.le)


def _linear(x: Expr, key: Index) -> tuple[int, Expr] | None:
    """Write an int64 as `slope * key + rest`, and return the two."""
    if x.dtype is not DType.int64:
        return None
    if key not in x.variables:
        return 0, x
    match x:
        case Position() if isinstance(slope := dims.stride_along(x.dim, key), int):
            return slope, expr.position(x.dim - slope * key)
        case Apply(op=Op.add | Op.sub, operands=(a, b)):
            if (left := _linear(a, key)) and (right := _linear(b, key)):
                sign = 1 if x.op is Op.add else -1
                return left[0] + sign * right[0], expr.apply(x.op, left[1], right[1])
    return None
