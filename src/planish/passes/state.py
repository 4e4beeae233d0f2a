"""Finds a model's state: inputs, such as KV caches, that an output repeats with a few changes."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from planish.ir import dims, expr
from planish.ir.dims import Dim, Symbol, with_item
from planish.ir.expr import TRUE, Check, Fault, Load, Select, Value, loads_in
from planish.ir.graph import Append, Compute, Graph, Map, Node, Scatter, Segment, State
from planish.ir.reductions import Dot, anchor_of
from planish.ir.terms import walk
from planish.rewrite.driver import whole_program
from planish.rewrite.rewriter import Rewriter
from planish.rewrite.uses import Uses


def recognise_appends(graph: Graph) -> Graph:
    """Make an `Append` of each output that is an input of any length, and then something more."""
    inputs, outputs = set(graph.inputs), set(graph.outputs)

    def recognised(node: Map) -> Append | None:
        if not (node.output in outputs and isinstance(node.body, Select)):
            return None
        cache = node.body.then
        if not (isinstance(cache, Load) and cache.value in inputs and cache.index == node.axes):
            return None
        for axis, (at, length) in enumerate(zip(node.axes, cache.value.shape, strict=True)):
            is_first_part = node.body.condition is cache.mask is expr.less(at, length)
            shape = node.output.shape
            if is_first_part and _grows(length, shape[axis]):
                new = dims.fresh_indices(with_item(shape, axis, shape[axis] - length))
                target = with_item(new, axis, length + new[axis])
                update = node.inlined(Load(node.output, target, TRUE))
                parts = (dims.indices_in(new), target, update, TRUE, None, axis)
                return Append(node.output, cache, *parts, origins=node.origins)
        return None

    return Rewriter(graph).replace_maps(recognised)


def _grows(before: Dim, after: Dim) -> bool:
    """Padding to a set length may as well cut."""
    return isinstance(before, Symbol) and dims.at_most(before, after)


@whole_program
def find_state(graph: Graph) -> Graph:
    """Give each segment its `states`. A nested one may run many times, so it gets none."""
    rewriter = Rewriter(graph)
    inputs = {x for x in graph.inputs if len(rewriter.users[x]) == 1}.difference(graph.outputs)
    unsettled = _unsettled_values(graph)

    def with_state(segment: Segment) -> Segment | None:
        uses = Uses(Graph(segment.inputs, segment.nodes, segment.results))
        groups: dict[tuple[int, bool, object], list[tuple[Value, Value]]] = defaultdict(list)
        for node in segment.nodes:
            if not isinstance(node, Scatter) or (old := _replaced(node, uses)) is None:
                continue
            if old in inputs and (not unsettled or _is_repeatable(node, old, uses, unsettled)):
                axis, new = node.axis if isinstance(node, Append) else 0, node.output
                form = old.dtype, old.shape, new.shape
                groups[axis, old.shape != new.shape, form].append((old, new))
        # Tensors of one form share their symbols, so that equal layers still compile once.
        states = tuple(
            State(tuple(pairs), axis, Symbol(f"filled{n}", False), _capacities(n) if grows else ())
            for n, ((axis, grows, _), pairs) in enumerate(groups.items())
        )
        return replace(segment, states=states) if states else None

    return rewriter.replace_nodes(Segment, with_state)


def _capacities(number: int) -> tuple[Symbol, ...]:
    return Symbol(f"old_capacity{number}", False), Symbol(f"new_capacity{number}", False)


def _replaced(node: Scatter, uses: Uses) -> Value | None:
    """Return the tensor that a scatter starts from, if its result could take that one's memory."""
    load, new = node.body, node.output
    if not (isinstance(load, Load) and load.index and load.index == node.axes):
        return None
    old = load.value
    if new not in uses.pinned or old.dtype is not new.dtype or uses.users[old][-1] is not node:
        return None
    if any(x.value is old for x in loads_in(*node.terms[1:])):
        return None
    if old.shape == new.shape:
        return old if load.mask is TRUE or isinstance(node, Append) else None
    # Spare capacity changes the strides, by which a matmul's operands have been laid out.
    anchors = (anchor_of(x.body) for x in uses.users[new] if isinstance(x, Compute))
    multiplied = (x.value for dot in anchors if isinstance(dot, Dot) for x in loads_in(dot))
    can_grow = isinstance(node, Append) and uses.only_user(old) and new not in multiplied
    return old if can_grow else None


def _unsettled_values(graph: Graph) -> set[Value]:
    """A call that overflows 16 bits is run again. Return the values that may differ then."""
    found: set[Value] = set()
    for node in graph.nodes:
        for step in node.nodes if isinstance(node, Segment) else [node]:
            if _may_overflow(step) or not found.isdisjoint(step.inputs):
                found.update(step.outputs)
    return found


def _may_overflow(node: Node) -> bool:
    if isinstance(node, Compute):
        terms = walk(*node.terms, enter=lambda term: term.reads_memory)
        return any(isinstance(x, Check) and x.fault is Fault.overflow for x in terms)
    inner = node.nodes if isinstance(node, Segment) else [n for g in node.graphs for n in g.nodes]
    return any(map(_may_overflow, inner))


def _is_repeatable(node: Scatter, old: Value, uses: Uses, unsettled: set[Value]) -> bool:
    """Tell whether a second run gives the right result from what the first has left."""
    places = (load.value for load in loads_in(*node.target, node.mask))
    is_chained = any(user.outputs == node.outputs for user in uses.users[node.output])
    is_plain = node.op is None and not is_chained and uses.only_user(old) is node
    return is_plain and unsettled.isdisjoint(places)
